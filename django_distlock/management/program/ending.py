"""Ending run_locked's own process, also when a log handler or stderr is blocked."""

import logging
import os
import select
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from django_distlock.management.program import exits
from django_distlock.utils import logs
from django_distlock.utils.threads import spawn

_TIME_TO_FLUSH = 0.1
# Seconds until a log handler counts as blocked. One that mails a failure may only be slow.
_BLOCKED_AFTER, _BLOCKED_AFTER_A_STOP = 20, 3


def is_whole_process() -> bool:
    """False in a script that calls `execute_from_command_line`, and may go on afterwards."""
    return "run_locked" in sys.argv


def end_now(code: int) -> NoReturn:
    """End every thread. Pending output and log records get a moment to be written."""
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


class ExitWatch:
    """Ends the process if logging blocks after the run.

    Recording the run may log, and Python's own exit waits for stderr and for every log handler.
    """

    def __init__(self) -> None:
        self._code: int | None = None

    @contextmanager
    def after(self) -> Iterator[None]:
        """Watch from the end of this block. The last block to end gives the exit code."""
        code = 0
        try:
            yield
        except BaseException as error:
            code = exits.code_for(error)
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
            _flush_stdout()  # a finished command's output waits for its reader, however slow
        while _can_log(_BLOCKED_AFTER_A_STOP if _was_stopped(code) else _BLOCKED_AFTER):
            time.sleep(0.1)
        end_now(self._code or 0)


def _was_stopped(code: int) -> bool:
    return code == exits.LOST or code >= exits.SIGNALLED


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
