"""Exit codes, and the signals that lead to them."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from django.core.management.base import CommandError

from django_distlock.errors import LockLost

USAGE, UNAVAILABLE, LOST, NOT_EXECUTABLE, NOT_FOUND, SIGNALLED = 2, 69, 75, 126, 127, 128

_NAMES = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


class Exit(SystemExit):
    """Its text is the run's reason. As a SystemExit it gets past `except Exception`."""

    def __str__(self) -> str:
        return f"The command ended with exit code {self.code}."


def code_for(error: BaseException) -> int:
    """The exit code of a management command that raises `error`."""
    if isinstance(error, KeyboardInterrupt):
        return SIGNALLED + signal.SIGINT
    if isinstance(error, LockLost):
        return LOST
    if isinstance(error, CommandError):
        return error.returncode
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        return error.code or 0
    return 1


@contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int, Any], object] | int) -> Iterator[None]:
    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                restore.callback(signal.signal, number, signal.signal(number, handler))
        yield
