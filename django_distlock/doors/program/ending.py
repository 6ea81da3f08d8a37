"""Ending run_locked's own process, also when a log handler or stderr is blocked."""

import logging
import os
import select
import sys
import threading
import time
from contextlib import suppress
from typing import NoReturn

from django_distlock.common import logs
from django_distlock.common.threads import spawn

_TIME_TO_FLUSH = 0.1
_BLOCKED_AFTER = 3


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


def end_if_logging_blocks(code: int, *, keep_output: bool) -> None:
    """Watch over the normal exit, in which Python waits for stderr and for every log handler.

    With `keep_output`, what the command printed waits for its reader, however slow.
    """

    def watch() -> None:
        if keep_output:
            _flush_stdout()
        while _can_log():
            time.sleep(0.1)
        end_now(code)

    with suppress(RuntimeError):  # the process is out of threads
        spawn("exit", watch)


def _flush_stdout() -> None:
    with suppress(AttributeError, OSError, ValueError):  # it is missing, broken or closed
        sys.stdout.flush()


def _can_log() -> bool:
    logger: logging.Logger | None = logging.getLogger("django_distlock")
    while logger:
        for lock in filter(None, [handler.lock for handler in logger.handlers]):
            if not lock.acquire(timeout=_BLOCKED_AFTER):
                return False
            lock.release()
        logger = logger.parent
    try:
        return bool(select.select([], [2], [], _BLOCKED_AFTER)[1])
    except OSError:  # stderr is closed, or this is Windows
        return True
