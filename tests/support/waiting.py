import time
from dataclasses import dataclass
from pathlib import Path

# Generous, because only a failing test waits this long.
TIMEOUT = 30


def wait_until(condition, timeout=TIMEOUT):
    """Return the first true value of `condition()`."""
    began = time.monotonic()
    while not (value := condition()):
        if (waited := time.monotonic() - began) > timeout:
            raise AssertionError(f"{condition!r} was still {value!r} after {timeout} s")
        _pause(waited, 0.02)
    return value


def stays_true(condition, seconds):
    """Fail if `condition()` is ever false in the next `seconds`."""
    began = time.monotonic()
    while True:
        assert condition(), f"{condition!r} became false"
        if (waited := time.monotonic() - began) > seconds:
            return
        _pause(waited, 0.05)


def _pause(waited, shortest):
    """Most conditions are queries, so a long wait asks less often."""
    time.sleep(min(max(waited / 10, shortest), 0.1))


@dataclass(frozen=True)
class Flag:
    """An event shared by processes. It is a file, so a killed or frozen one cannot jam it."""

    path: Path

    def set(self):
        self.path.touch()

    def is_set(self):
        return self.path.exists()

    def wait(self):
        wait_until(self.is_set)
