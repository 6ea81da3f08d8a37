"""Run a Django or Celery task on one node only."""

from django_distlock.decorator import single_instance
from django_distlock.errors import Interrupted, LockBusy, LockError, LockLost, LockUnavailable
from django_distlock.jobs.checkpoints import checkpoint
from django_distlock.jobs.triggers import current_run
from django_distlock.locks.lease import Lease
from django_distlock.locks.lock import Lock, current_lease
from django_distlock.locks.multi import MultiLock
from django_distlock.locks.row_lock import transaction_lock
from django_distlock.locks.semaphore import Semaphore
from django_distlock.scheduling import add_schedule, remove_schedule
from django_distlock.sending import send_once

__all__ = [
    "Interrupted",
    "Lease",
    "Lock",
    "LockBusy",
    "LockError",
    "LockLost",
    "LockUnavailable",
    "MultiLock",
    "Semaphore",
    "add_schedule",
    "checkpoint",
    "current_lease",
    "current_run",
    "remove_schedule",
    "send_once",
    "single_instance",
    "transaction_lock",
]
