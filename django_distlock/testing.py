"""Help for the tests of projects that use django-distlock."""

from collections.abc import Iterator
from contextlib import contextmanager

from django_distlock.backends.holder import Holder
from django_distlock.locks.acquisition import LockOptions, acquire
from django_distlock.utils.text import checked_name

__all__ = ["held"]


@contextmanager
def held(name: str, *, backend: str = "default") -> Iterator[None]:
    """Hold a lock as if another node held it, for the length of a `with` block.

    The code under test finds the lock busy, and its holder is the node "other-node".

    Args:
        name: The lock's name, or a job's key.
        backend: An alias of `DISTLOCK`.

    Raises:
        LockBusy: The lock is already held.
        LockUnavailable: The backend did not answer.
        ValueError: The name is not valid, or the alias is unknown.

    Example:
        Test what a view does when the lock is busy::

            with held("checkout"):
                response = client.post("/checkout/")
            assert response.status_code == 409
    """
    options = LockOptions.parse(0, None, None, backend)._replace(
        holder=Holder("other-node", 1), reentrant=False, release_after_commit=False
    )
    lease = acquire(checked_name(name), options)
    try:
        yield
    finally:
        lease.release()
