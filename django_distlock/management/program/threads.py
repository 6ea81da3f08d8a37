"""The threads that a management command starts. Its lock must cover them too."""

import os
import signal
import threading
import time
from contextlib import suppress

from django_distlock.management.program import exits


class CommandThreads:
    """The threads that start from now on. Only for the main thread of a process that will exit."""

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
            # A dummy stands for a thread that `threading` did not start, and may outlast it.
            if not thread.name.startswith(("distlock-", "Dummy-"))
        ]

    def wait(self) -> None:
        """Wait for those that are not daemons, as Python does when it exits."""
        if self._any_non_daemon():
            # An executor's idle workers end only at this call, so a plain join() would never
            # return. It has no public form; multiprocessing ends its children with it too.
            threading._shutdown()  # type: ignore[attr-defined]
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
