"""How our commands end: their exit codes, their signals, and exiting when output is blocked."""

import logging
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NoReturn

from django.core.management.base import CommandError

from django_distlock.errors import LockLost
from django_distlock.utils import logs
from django_distlock.utils.threads import spawn
from django_distlock.utils.unraisable import catching_unraisable

USAGE, UNAVAILABLE, LOST, NOT_EXECUTABLE, NOT_FOUND, SIGNALLED = 2, 69, 75, 126, 127, 128

_NAMES = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]

_TIME_TO_FLUSH = 0.1
_TIME_TO_LEAVE_THE_HOOK = 0.1
# Seconds until a log handler counts as blocked. One that mails a failure may only be slow.
_BLOCKED_AFTER, _BLOCKED_AFTER_A_STOP = 20, 3


class Exit(SystemExit):
    """Ends the command. Its text becomes the run's reason. `except Exception` does not catch it."""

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
    """Handle these signals with `handler` inside the block. Off the main thread, do nothing."""
    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                restore.callback(signal.signal, number, signal.signal(number, handler))
        yield


@contextmanager
def interrupting(numbers: Iterable[int], handler: Callable[[int], object]) -> Iterator[None]:
    """Like `handling`, for a handler that raises `SystemExit`.

    If Python drops that exception, as it does in a `__del__`, the signal is sent again.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    signal_of: dict[BaseException, int] = {}  # by what the handler raised, until the block ends

    def on_signal(number: int, _: object) -> None:
        try:
            handler(number)
        except SystemExit as error:
            signal_of[error] = number
            raise

    def send_again(error: BaseException) -> None:
        if number := signal_of.pop(error, None):
            os.kill(os.getpid(), number)

    def on_dropped(error: BaseException) -> bool:
        if is_ours := isinstance(error, SystemExit) and error in signal_of:
            _call_after_hook(partial(send_again, error))
        return is_ours

    with catching_unraisable(on_dropped), handling(numbers, on_signal):
        try:
            yield
        finally:
            signal_of.clear()


def _call_after_hook(call: Callable[[], None]) -> None:
    """Make the call on a thread, once this one has left `sys.unraisablehook`.

    Python drops an exception that is raised in the hook too.
    """
    leaving = threading.Event()

    def wait_and_call() -> None:
        leaving.wait()
        time.sleep(_TIME_TO_LEAVE_THE_HOOK)
        call()

    try:
        spawn("signal", wait_and_call)
    finally:
        leaving.set()


def handling_fatal_signals(handler: Callable[[int], object]) -> AbstractContextManager[None]:
    """Call `handler` inside the block, in place of each signal that would end this process."""
    pid = os.getpid()

    def on_signal(number: int) -> None:
        if os.getpid() == pid:
            handler(number)
        else:  # a worker that the job forked dies as it would without us
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    return interrupting([n for n in SIGNALS if signal.getsignal(n) == signal.SIG_DFL], on_signal)


def is_whole_process() -> bool:
    """False in a script that calls `execute_from_command_line`, and may go on afterwards."""
    return "run_locked" in sys.argv


def end_now(code: int) -> NoReturn:
    """End the process at once, after a moment for pending output and log records."""
    flushed = threading.Event()

    def flush() -> None:
        logs.flush(_TIME_TO_FLUSH)
        _flush_stdout()
        flushed.set()

    try:
        spawn("flush", flush)
        flushed.wait(_TIME_TO_FLUSH)
    finally:
        os._exit(code)


class BlockedExitGuard:
    """Ends the process if stderr or a log handler is blocked once the command has ended.

    Otherwise the process could hang: recording the run may log, and Python's own exit waits for
    stderr and for every log handler.
    """

    def __init__(self) -> None:
        self._code: int | None = None

    @contextmanager
    def after(self) -> Iterator[None]:
        """Start watching when this block ends. The last such block to end sets the exit code."""
        code = 0
        try:
            yield
        except BaseException as error:
            code = code_for(error)
            raise
        finally:
            earlier, self._code = self._code, code
            if earlier is None:
                with suppress(RuntimeError):  # the process is out of threads
                    spawn("exit", self._watch, code)
            elif not _was_stopped(code):
                _flush_stdout()  # Python aborts if it exits while another thread is flushing

    def _watch(self, code: int) -> None:
        if not _was_stopped(code):
            _flush_stdout()  # a command that ended by itself loses no output to a slow reader
        while _can_log(_BLOCKED_AFTER_A_STOP if _was_stopped(code) else _BLOCKED_AFTER):
            time.sleep(0.1)
        end_now(self._code or 0)


def _was_stopped(code: int) -> bool:
    return code == LOST or code >= SIGNALLED


def _flush_stdout() -> None:
    with suppress(AttributeError, OSError, ValueError):  # it is missing, broken or closed
        sys.stdout.flush()


def _can_log(timeout: float) -> bool:
    logger: logging.Logger | None = logging.getLogger("django_distlock")
    while logger:
        for lock in filter(None, [handler.lock for handler in logger.handlers]):
            if not lock.acquire(timeout=timeout):
                return False
            lock.release()
        logger = logger.parent
    try:
        return bool(select.select([], [2], [], timeout)[1])
    except OSError:  # stderr is closed, or this is Windows
        return True
