"""Logging that shows no password, and that cannot hold up the code that a lease depends on.

A log handler can block, as stderr does when it is full.
"""

import logging
import sys
import time
import traceback
from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from django_distlock.utils.clock import monotonic
from django_distlock.utils.process import per_process
from django_distlock.utils.text import scrub_end
from django_distlock.utils.threads import LazyThread

_MOST_QUEUED = 1000

if TYPE_CHECKING:
    _Adapter = logging.LoggerAdapter[logging.Logger]
else:
    _Adapter = logging.LoggerAdapter


def _scrub_traceback(record: logging.LogRecord) -> bool:
    """A log filter. Handlers get a traceback that holds a secret only as text, with it blanked."""
    if record.exc_info and (error := record.exc_info[1]) is not None:
        text = "".join(traceback.format_exception(error)).rstrip("\n")
        if (scrubbed := scrub_end(text)) != text:
            record.exc_info, record.exc_text = None, scrubbed
    return True


logging.getLogger("django_distlock").addFilter(_scrub_traceback)


class BackgroundLogger(_Adapter):
    """A logger whose records reach their handlers on another thread, so that it never blocks."""

    def __init__(self, name: str = "django_distlock") -> None:
        super().__init__(logging.getLogger(name))
        self.logger.addFilter(_scrub_traceback)  # a logger does not inherit its parent's filters

    def log(self, level: int, msg: object, *args: object, **options: Any) -> None:
        if self.isEnabledFor(level):
            path, line, function, _ = self.logger.findCaller(stacklevel=2)
            error = sys.exc_info() if options.get("exc_info") else None
            record = self.logger.makeRecord(
                self.name, level, path, line, msg, args, error, function
            )
            _queue().add(record)


def flush(timeout: float) -> None:
    """Wait, for at most `timeout` seconds, until the handlers have taken every record."""
    _queue().wait_until_written(timeout)


class _Queue:
    def __init__(self) -> None:
        self._records: deque[logging.LogRecord] = deque()
        self._dropped = 0
        self._thread = LazyThread("log", self._write, lambda: self._records)

    def add(self, record: logging.LogRecord) -> None:
        if len(self._records) >= _MOST_QUEUED:
            self._dropped += 1
            return
        self._records.append(record)
        try:
            self._thread.start()
        except RuntimeError:  # no thread can start, and silence would be worse than a delay
            self._write()

    def wait_until_written(self, timeout: float) -> None:
        deadline = monotonic() + timeout
        while (self._records or self._thread.is_running) and monotonic() < deadline:
            time.sleep(0.01)

    def _write(self) -> None:
        with suppress(IndexError):
            while record := self._records.popleft():
                logging.getLogger(record.name).handle(record)
        if dropped := self._dropped:
            self._dropped -= dropped
            message = "A log handler was blocked, so %d record(s) were dropped."
            logging.getLogger("django_distlock").warning(message, dropped)


_queue = per_process(_Queue)
