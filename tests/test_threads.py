import threading
from queue import Empty
from unittest import mock

import pytest

from django_distlock.utils.queues import SignalSafeQueue
from django_distlock.utils.threads import spawn


def test_a_signal_cannot_strike_while_a_thread_starts():
    ran, main, wait = SignalSafeQueue(), threading.get_ident(), threading.Event.wait

    def interrupted_wait(*args):
        if threading.get_ident() == main:  # the only thread that runs signal handlers
            raise TimeoutError("A soft time limit.")
        return wait(*args)

    with mock.patch.object(threading.Event, "wait", interrupted_wait):
        spawn("test", lambda: ran.put(threading.current_thread().name))
        assert ran.get(timeout=30) == "distlock-test"


def test_a_thread_that_cannot_start_is_an_error():
    refusal = mock.patch.object(threading.Thread, "start", side_effect=RuntimeError("no room"))
    with refusal, pytest.raises(RuntimeError, match="no room"):
        spawn("test", print)


@pytest.mark.parametrize("timeout", [-1, 0, 1e-7, 1e-6, 1e-5])
def test_a_wait_that_is_over_at_once_does_not_last_for_ever(timeout):
    """The renewer's last sleep before a renewal can be this short."""
    mailbox = SignalSafeQueue()
    for number in range(3000):
        mailbox.put(number)
        assert mailbox.get(timeout) == number
        for empty in (mailbox, SignalSafeQueue()):
            with pytest.raises(Empty):
                empty.get(timeout)


@pytest.mark.stores("sqlite")
def test_patching_with_gevent_too_late_is_an_error_and_not_a_freeze(project):
    code = (
        "from gevent import monkey, sleep; monkey.patch_all(ssl=False)\n"
        "from django_distlock import Lock\n"
        "with Lock('a'): sleep(0.1)"
    )
    done = project.manage("shell", "-c", code)
    assert "patch_all() before Django loads" in done.stderr
