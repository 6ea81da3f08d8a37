"""Loops that go on through failures."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from django_distlock.errors import CannotSend, LockUnavailable
from django_distlock.utils.clock import monotonic
from django_distlock.utils.logs import BackgroundLogger
from django_distlock.utils.text import printable
from django_distlock.utils.threads import spawn

_WARNING_INTERVAL = 60.0


class FailureLog:
    """Logs what keeps a loop from working: at once, and then once a minute while it lasts.

    With `in_background`, a blocked log handler does not hold the loop up.
    """

    def __init__(self, subject: str, *, in_background: bool = False) -> None:
        self._subject, self._quiet_until = printable(subject), 0.0
        self._logger = BackgroundLogger() if in_background else logging.getLogger("django_distlock")

    def add(self, error: Exception) -> None:
        if monotonic() >= self._quiet_until:
            self._quiet_until = monotonic() + _WARNING_INTERVAL
            if isinstance(error, (LockUnavailable, CannotSend)):
                self._logger.warning("%s is waiting out a failure: %s", self._subject, error)
            else:
                self._logger.error("%s failed, and will try again.", self._subject, exc_info=error)

    @contextmanager
    def logged(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.add(error)


class Repeater:
    """A thread that calls `step`, and sleeps for the seconds that it returns, until `stop`."""

    def __init__(self, name: str, step: Callable[[], float], first_sleep: float = 0) -> None:
        self._step, self._first_sleep = step, first_sleep
        self._stopping, self._stopped = threading.Event(), threading.Event()
        spawn(name, self._repeat)

    def stop(self, timeout: float = 5) -> None:
        """Wait, for at most `timeout` seconds, for a step that is under way."""
        self._stopping.set()
        self._stopped.wait(timeout)

    def _repeat(self) -> None:
        try:
            self._stopping.wait(self._first_sleep)
            while not self._stopping.is_set():
                self._stopping.wait(self._step())
        finally:
            self._stopped.set()
