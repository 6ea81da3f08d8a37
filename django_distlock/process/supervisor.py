"""Running a management command in this process, where it can use `current_lease()`."""

import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from django_distlock.errors import LockUnavailable
from django_distlock.jobs.triggers import current_run
from django_distlock.locks.lease import Lease, held_lock
from django_distlock.models import Cause, Run
from django_distlock.process import exits
from django_distlock.runs import deaths
from django_distlock.signals import run_finished
from django_distlock.utils.logs import BackgroundLogger
from django_distlock.utils.threads import spawn
from django_distlock.utils.unraisable import catching_unraisable

logger = BackgroundLogger()

_TIME_TO_UNWIND = 0.8  # seconds; a lost lock is released after one second
_TIME_TO_RECORD = 0.4  # the last part of that time
_TIME_FOR_THREADS = 0.2  # the rest of the time to unwind is for recording the run
_INTERRUPTIONS = (exits.Exit, KeyboardInterrupt)


def run_until_lost(command: Callable[[], object], lease: Lease, *, own_process: bool) -> None:
    """Call `command`. If the lease is lost, interrupt it and raise LockLost.

    `own_process` is true under `manage.py`, and false under `call_command`. If it is true, the lock
    also covers the command's threads, and a command that does not stop ends the whole process.
    """
    ended, thread = threading.Event(), threading.current_thread()
    on_main_thread = thread is threading.main_thread()
    # Not SIGTERM, for which the command may have a handler that lets it go on.
    alarm = getattr(signal, "SIGURG", None) if on_main_thread else None
    will_exit = own_process and exits.is_whole_process()
    threads = _CommandThreads() if will_exit and on_main_thread else None

    run = current_run()
    assert run

    def is_lost() -> bool:
        return lease.lost and not held_lock(lease).is_inherited

    def interrupt(*_: object) -> None:
        if is_lost() and not ended.is_set():
            raise exits.Exit(exits.LOST)

    def stop(_: Lease) -> None:
        if alarm and thread.ident and not ended.is_set():
            signal.pthread_kill(thread.ident, alarm)
        if own_process:
            end_process_unless(ended.wait, lease, run)

    def wait_for_threads() -> None:
        if threads and not lease.lost:
            threads.wait()

    def stop_threads(code: int) -> bool:
        """Return whether the threads end in time. If not, the process is set to end."""
        if threads:
            threads.wait_at_most(_TIME_FOR_THREADS)
            if running := threads.running():
                _end_once_recorded(lease, code, running)
                return False
        return True

    stopped_with: int | None = None
    try:
        with exits.interrupting([alarm] if alarm else [], interrupt):
            lease.on_lost(stop)
            try:
                command()
            except BaseException as error:
                if not isinstance(error, _INTERRUPTIONS):
                    wait_for_threads()
                raise
            wait_for_threads()
    except BaseException as error:
        if isinstance(error, _INTERRUPTIONS):
            stopped_with = exits.code_for(error)
        if is_lost() and isinstance(error, (Exception, SystemExit)):
            raise held_lock(lease).error() from None
        raise
    finally:
        stopped_with = exits.LOST if is_lost() else stopped_with
        if stopped_with is None or stop_threads(stopped_with):
            ended.set()
    if is_lost():  # the command caught the interruption
        raise held_lock(lease).error()


def end_process_unless(stops_within: Callable[[float], bool], lease: Lease, run: Run) -> None:
    """Give code that has lost its lease a moment to stop. If it does not, end the process."""
    error = held_lock(lease).error()

    def record_end() -> None:
        """Nothing is recorded after `end_now`. A command that stops after all replaces this."""
        reason = f"{error} The command did not stop, so its process was ended."
        with suppress(LockUnavailable):
            deaths.record_own_death(run, Cause.LOST_LOCK, reason)

    if stops_within(_TIME_TO_UNWIND - _TIME_TO_RECORD):
        return
    with suppress(RuntimeError):  # no thread can start
        spawn("lost-run", record_end)
    if not stops_within(_TIME_TO_RECORD):
        logger.error("%s The command did not stop, so its process ends.", error)
        exits.end_now(exits.LOST)


def _end_once_recorded(lease: Lease, code: int, running: list[threading.Thread]) -> None:
    """End the process after the run is recorded, but before the lock is released.

    Only the end of the process can stop a thread. A release would let the next holder start while
    those threads still run, so the lock is left to expire.
    """

    def end(**_: object) -> None:
        if threading.current_thread() is threading.main_thread():  # not a job in those threads
            logger.warning(
                "%s The process ends and leaves the lock to expire, since threads still run: %s.",
                held_lock(lease).error() if lease.lost else exits.Exit(code),
                ", ".join(sorted(thread.name for thread in running)),
            )
            exits.end_now(code)

    run_finished.connect(end, weak=False)


class _CommandThreads:
    """The threads started after this object. Only for the main thread of an exiting process."""

    def __init__(self) -> None:
        self._earlier, self._pid = set(threading.enumerate()), os.getpid()

    def running(self) -> list[threading.Thread]:
        if os.getpid() != self._pid:  # a child that the command forked holds no lock
            return []
        # Not is_alive(), which can be False for a running thread once a signal has hit its join().
        started = set(threading.enumerate()) - self._earlier
        return [
            thread
            for thread in started
            # A "Dummy" is a thread that `threading` did not start. It stays listed after it ends.
            if not thread.name.startswith(("distlock-", "Dummy-"))
        ]

    def wait(self) -> None:
        """Wait for those that are not daemons, as Python does when it exits."""
        if self._any_non_daemon():
            _join_as_at_exit()
        while self._any_non_daemon():
            time.sleep(0.02)

    def wait_at_most(self, seconds: float) -> None:
        """Like wait(), but any signal that stops a command also ends the wait."""

        def give_up(*_: object) -> None:
            raise TimeoutError

        if self._any_non_daemon() and hasattr(signal, "setitimer"):
            with (
                suppress(TimeoutError, KeyboardInterrupt, exits.Exit),
                exits.handling([signal.SIGALRM], give_up),
            ):
                try:
                    signal.setitimer(signal.ITIMER_REAL, seconds)
                    self.wait()
                finally:
                    signal.setitimer(signal.ITIMER_REAL, 0)

    def _any_non_daemon(self) -> bool:
        return any(not thread.daemon for thread in self.running())


def _join_as_at_exit() -> None:
    """An executor's idle workers end only at this call, so a plain join() would never return."""
    swallowed: list[BaseException] = []
    waiting_thread = threading.get_ident()

    def keep_interruption(error: BaseException) -> bool:
        if threading.get_ident() != waiting_thread:  # the command's own, from a `__del__`
            return False
        if is_interruption := isinstance(error, (*_INTERRUPTIONS, TimeoutError)):
            swallowed.append(error)
        return is_interruption

    # From Python 3.13, the call drops a signal handler's exception, and just returns.
    with catching_unraisable(keep_interruption):
        # It has no public form; multiprocessing ends its children with it too.
        # tests/test_canaries.py fails if Python changes it.
        threading._shutdown()  # type: ignore[attr-defined]
    if swallowed:
        raise swallowed[0]
