"""Places where a log line blocks for ever."""

import contextlib
import logging
import os
import threading


@contextlib.contextmanager
def full_pipe():
    """The writing end of a pipe that is full, and that nobody reads."""
    reader, writer = os.pipe()
    try:
        os.set_blocking(writer, False)
        with contextlib.suppress(BlockingIOError):
            while True:
                os.write(writer, b"." * 4096)
        os.set_blocking(writer, True)
        yield writer
    finally:
        os.close(reader)
        os.close(writer)


class BlockedHandler(logging.Handler):
    def emit(self, record):
        threading.Event().wait()
