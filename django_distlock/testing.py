"""Help for the tests of projects that use django-distlock."""

from collections.abc import Iterator
from contextlib import contextmanager

from django_distlock.backends.holder import Holder
from django_distlock.locks.acquiring import acquire
from django_distlock.locks.terms import LockOptions
from django_distlock.utils.text import checked_name

__all__ = ["held"]


@contextmanager
def held(name: str, *, backend: str = "default") -> Iterator[None]:
    """Make the lock `name`, or a job with that key, look held by the node "other-node"."""
    terms = LockOptions.parse(0, None, None, backend)
    rival = terms._replace(holder=Holder("other-node", 1), reentrant=False)
    lease = acquire(checked_name(name), rival)
    try:
        yield
    finally:
        lease._drop()
