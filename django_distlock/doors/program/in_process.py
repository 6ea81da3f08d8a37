"""Running a management command here, where it can use `current_lease()`."""

import logging
import os
import signal
import threading
from collections.abc import Callable

from django_distlock.doors.program import exits
from django_distlock.locks.lease import Lease

logger = logging.getLogger("django_distlock")

_TIME_TO_UNWIND = 0.8  # the renewer hands a lost lock on after a second


def run_until_lost(command: Callable[[], object], lease: Lease, *, own_process: bool) -> None:
    ended, thread = threading.Event(), threading.current_thread()
    # Not SIGTERM, for which the command may have a handler that lets it go on.
    alarm = getattr(signal, "SIGURG", None) if thread is threading.main_thread() else None

    def interrupt(*_: object) -> None:
        if lease.lost and not lease._inherited and not ended.is_set():
            raise exits.Exit(exits.LOST)

    def stop(_: Lease) -> None:
        if alarm and thread.ident and not ended.is_set():
            signal.pthread_kill(thread.ident, alarm)
        if own_process and not ended.wait(_TIME_TO_UNWIND):
            logger.error("%s The command did not stop, so its process ends.", lease._error())
            os._exit(exits.LOST)

    try:
        with exits.handling([alarm] if alarm else [], interrupt):
            lease.on_lost(stop)
            command()
    except (Exception, SystemExit):
        if lease.lost and not lease._inherited:
            raise lease._error() from None
        raise
    finally:
        ended.set()
