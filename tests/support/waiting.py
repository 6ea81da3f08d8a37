import time
from dataclasses import dataclass
from pathlib import Path

# Generous, because only a failing test waits this long.
TIMEOUT = 30


def wait_until(condition, timeout=TIMEOUT):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"{condition!r} was still {value!r} after {timeout} s")
        time.sleep(0.02)
    return value


def stays_true(condition, seconds):
    """Fail if `condition()` is ever false in the next `seconds`."""
    deadline = time.monotonic() + seconds
    while True:
        assert condition(), f"{condition!r} became false"
        if time.monotonic() > deadline:
            return
        time.sleep(0.05)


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
