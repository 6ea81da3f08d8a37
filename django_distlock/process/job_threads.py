"""The threads that a job has started, in a process that ends with that job."""

import math
import os
import threading
import time

from django_distlock.utils.clock import monotonic
from django_distlock.utils.threads import spawn


class JobThreads:
    """The threads started after this object."""

    def __init__(self) -> None:
        self._earlier, self._pid = set(threading.enumerate()), os.getpid()

    def running(self) -> list[threading.Thread]:
        if os.getpid() != self._pid:  # a child that the job forked holds no lock
            return []
        # Not is_alive(), which can be False for a running thread once a signal has hit its join().
        started = set(threading.enumerate()) - self._earlier
        # A "Dummy" is a thread that `threading` did not start. It stays listed after it ends.
        return [thread for thread in started if not thread.name.startswith(("distlock-", "Dummy-"))]

    def wait(self, seconds: float = math.inf) -> bool:
        """Wait for those that are not daemons, as Python does at exit. Return whether they end."""
        until = monotonic() + seconds
        if self._any_non_daemon():
            # An executor's idle workers end only at these hooks, which no public call runs.
            # tests/test_canaries.py fails if Python changes that.
            for hook in reversed(threading._threading_atexits):  # type: ignore[attr-defined]
                spawn("executors", hook)
        while self._any_non_daemon():
            if monotonic() >= until:
                return False
            time.sleep(0.02)
        return True

    def _any_non_daemon(self) -> bool:
        return any(not thread.daemon for thread in self.running())
