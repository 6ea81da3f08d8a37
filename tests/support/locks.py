"""What the backend says about a lock, and renewing one on demand."""

from django_distlock.backends import get_backend
from django_distlock.db.lease_file import lease_database
from django_distlock.locks.lease import held_lock
from django_distlock.locks.renewer import renewer
from django_distlock.models import LockRow
from django_distlock.utils.clock import monotonic

from .waiting import wait_until


def state(name):
    found = get_backend("default").inspect(name)
    return found[0] if found else None


def lease_rows(work, model=LockRow):
    """Call `work` with the rows of a table that SQLite keeps in its second file."""
    return lease_database("default").query(lambda using: work(model.objects.using(using)))


def holder(name):
    """The node that holds it, or None."""
    found = state(name)
    return found.holder.node if found else None


def wait_for_waiters(name, count):
    wait_until(lambda: (found := state(name)) and found.waiters == count)


def renew_now(lease):
    """Have the renewer extend the lease or lose it. A short lease would not survive a pause."""
    held = held_lock(lease)
    until, held.renew_at = held.until, monotonic()
    renewer().wake()
    wait_until(lambda: lease.lost or held.until > until)
