"""What the backend says about a lock."""

from django_distlock.backends import get_backend

from .waiting import wait_until


def state(name):
    found = get_backend("default").inspect(name)
    return found[0] if found else None


def holder(name):
    """The node that holds it, or None."""
    found = state(name)
    return found.holder.node if found else None


def wait_for_waiters(name, count):
    wait_until(lambda: (found := state(name)) and found.waiters == count)
