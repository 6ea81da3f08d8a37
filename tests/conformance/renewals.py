"""Seeing a renewal without a short lease, which any pause of the process would lose."""

from django_distlock.locks.lease import held_lock
from django_distlock.locks.renewer import renewer
from django_distlock.utils.clock import monotonic
from tests.support.waiting import wait_until


def renew_now(lease):
    """Make the next renewal due, and wait until the renewer has extended the lease or lost it."""
    held = held_lock(lease)
    until, held.renew_at = held.until, monotonic()
    renewer().wake()
    wait_until(lambda: lease.lost or held.until > until)
