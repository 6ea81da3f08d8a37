import threading
from queue import SimpleQueue
from unittest import mock

from django_distlock.common.threads import spawn


def test_a_signal_cannot_strike_while_a_thread_starts():
    ran, main, wait = SimpleQueue(), threading.get_ident(), threading.Event.wait

    def interrupted_wait(*args):
        if threading.get_ident() == main:  # the only thread that runs signal handlers
            raise TimeoutError("A soft time limit.")
        return wait(*args)

    with mock.patch.object(threading.Event, "wait", interrupted_wait):
        spawn("test", lambda: ran.put(threading.current_thread().name))
        assert ran.get(timeout=30) == "distlock-test"
