"""The order of a job's steps."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from django_distlock.backends.holder import this_process
from django_distlock.common.text import digest
from django_distlock.errors import LockBusy, LockUnavailable
from django_distlock.jobs.execution import Execution, Skip
from django_distlock.jobs.spec import JobSpec, Trigger
from django_distlock.locks.contender import acquire
from django_distlock.locks.lease import Lease

T = TypeVar("T")


class Skipped(NamedTuple):
    reason: str


def run_job(spec: JobSpec, key: str, trigger: Trigger, body: Callable[[], T]) -> T | Skipped:
    execution = Execution(spec, key, trigger)
    lease = None
    try:
        try:
            execution.admit()
            lease = _take_lock(execution)
            execution.start(lease)
        except (Skip, LockBusy, LockUnavailable) as refusal:
            if lease:
                lease.release()
            return _refuse(execution, refusal)
        try:
            with execution.running(lease):
                result = body()
        except BaseException as error:
            execution.finish(lease, error)
            raise
        execution.finish(lease, None)
        return result
    finally:
        if lease:
            lease.release()


def _take_lock(execution: Execution) -> Lease:
    key = execution.key
    terms = execution.spec.terms._replace(holder=this_process(execution.trigger.task_id))
    try:
        return acquire(key, terms, execution)
    except LockBusy:
        if execution.spec.on_busy != "coalesce":
            raise
        # One caller takes the seat of "next to run", and gives it up before its run starts. So
        # whoever finds the seat taken knows that a run will start later.
        seat_terms = terms._replace(wait=0, max_hold=None, reentrant=False)
        try:
            seat = acquire(
                f"distlock:next:{digest(key, execution.spec.name, execution.run.tick)}",
                seat_terms,
                execution,
            )
        except LockBusy:
            raise Skip(f"Lock {key!r} is held, and another call is waiting to run next.") from None
    try:
        return acquire(key, terms._replace(wait=None), execution)
    finally:
        seat._drop()


def _refuse(execution: Execution, refusal: Exception) -> Skipped:
    if isinstance(refusal, LockUnavailable):
        execution.fail(refusal)
        raise refusal
    execution.skip(str(refusal))
    if isinstance(refusal, LockBusy) and execution.spec.on_busy == "raise":
        raise refusal
    return Skipped(str(refusal))
