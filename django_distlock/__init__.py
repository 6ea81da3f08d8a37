"""Run a Django or Celery task on one node only."""

from django_distlock.decorator import single_instance
from django_distlock.errors import LockBusy, LockError, LockLost, LockUnavailable
from django_distlock.jobs.calls import current_run
from django_distlock.locks.lease import Lease
from django_distlock.locks.lock import Lock, current_lease
from django_distlock.locks.row_lock import transaction_lock

__all__ = [
    "Lease",
    "Lock",
    "LockBusy",
    "LockError",
    "LockLost",
    "LockUnavailable",
    "current_lease",
    "current_run",
    "single_instance",
    "transaction_lock",
]
