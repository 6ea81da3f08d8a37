"""Running a management command here, where it can use `current_lease()`."""

import signal
import threading
from collections.abc import Callable

from django_distlock.locks.lease import Lease
from django_distlock.management.program import exits
from django_distlock.management.program.ending import end_now, is_whole_process
from django_distlock.management.program.threads import CommandThreads
from django_distlock.signals import run_finished
from django_distlock.utils.logs import BackgroundLogger

logger = BackgroundLogger()

_TIME_TO_UNWIND = 0.8  # the renewer hands a lost lock on after a second
_TIME_FOR_THREADS = 0.2  # the rest of that time is for recording the run
_STOPS = (exits.Exit, KeyboardInterrupt)


def run_until_lost(command: Callable[[], object], lease: Lease, *, own_process: bool) -> None:
    """Call `command`, and stop it if the lease is lost. Only our `own_process` may be ended."""
    ended, thread = threading.Event(), threading.current_thread()
    on_main_thread = thread is threading.main_thread()
    # Not SIGTERM, for which the command may have a handler that lets it go on.
    alarm = getattr(signal, "SIGURG", None) if on_main_thread else None
    threads = CommandThreads() if own_process and on_main_thread and is_whole_process() else None

    def is_lost() -> bool:
        return lease.lost and not lease._inherited

    def interrupt(*_: object) -> None:
        if is_lost() and not ended.is_set():
            raise exits.Exit(exits.LOST)

    def stop(_: Lease) -> None:
        if alarm and thread.ident and not ended.is_set():
            signal.pthread_kill(thread.ident, alarm)
        if own_process and not ended.wait(_TIME_TO_UNWIND):
            logger.error("%s The command did not stop, so its process ends.", lease._error())
            end_now(exits.LOST)

    def wait_for_threads() -> None:
        if threads and not lease.lost:
            threads.wait()

    def stop_threads(code: int) -> bool:
        """Return whether they have ended. If not, the process will."""
        if threads:
            threads.wait_at_most(_TIME_FOR_THREADS)
            if running := threads.running():
                _end_once_recorded(lease, code, running)
                return False
        return True

    stopped_with: int | None = None
    try:
        with exits.handling([alarm] if alarm else [], interrupt):
            lease.on_lost(stop)
            try:
                command()
            except BaseException as error:
                if not isinstance(error, _STOPS):
                    wait_for_threads()
                raise
            wait_for_threads()
    except BaseException as error:
        if isinstance(error, _STOPS):
            stopped_with = exits.code_for(error)
        if is_lost() and isinstance(error, (Exception, SystemExit)):
            raise lease._error() from None
        raise
    finally:
        stopped_with = exits.LOST if is_lost() else stopped_with
        if stopped_with is None or stop_threads(stopped_with):
            ended.set()
    if is_lost():  # the command caught the interruption
        raise lease._error()


def _end_once_recorded(lease: Lease, code: int, running: list[threading.Thread]) -> None:
    """End the process between the run's record and the lock's release, so that the lock expires.

    Nothing else stops a thread, and a release would let the next holder start beside it.
    """

    def end(**_: object) -> None:
        if threading.current_thread() is threading.main_thread():  # not a job in those threads
            logger.warning(
                "%s The process ends and leaves the lock to expire, since threads still run: %s.",
                lease._error() if lease.lost else exits.Exit(code),
                ", ".join(sorted(thread.name for thread in running)),
            )
            end_now(code)

    run_finished.connect(end, weak=False)
