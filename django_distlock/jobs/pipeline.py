"""The order of a job's steps."""

import logging
import weakref
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, contextmanager
from typing import TypeVar

from django_distlock.errors import LockBusy, LockUnavailable
from django_distlock.jobs.execution import Execution
from django_distlock.jobs.outcomes import Duplicate, PutOff, Skip, Skipped
from django_distlock.jobs.spec import JobSpec, Trigger
from django_distlock.locks.acquiring import aacquire, acquire
from django_distlock.locks.lease import Lease
from django_distlock.locks.terms import LockOptions
from django_distlock.utils.aio import in_thread
from django_distlock.utils.text import digest

logger = logging.getLogger("django_distlock")

T = TypeVar("T")


_REFUSALS = (Skip, Duplicate, PutOff, LockBusy, LockUnavailable)


def run_job(spec: JobSpec, key: str, trigger: Trigger, body: Callable[[], T]) -> T | Skipped:
    execution = Execution(spec, key, trigger)
    lease = None
    try:
        try:
            execution.admit()
            lease = _take_lock(execution)
            execution.start(lease)
        except _REFUSALS as refusal:
            return _refuse(execution, lease, refusal)
        with execution.running(lease):
            result = body()
    except BaseException as error:
        execution.finish(lease, error)
        if not execution.has_committed_despite(error):
            raise
        logger.exception("%s raised an error after its commit, which stands.", spec.name)
        return result
    else:
        execution.finish(lease, None)
        return result
    finally:
        if lease:
            lease.release()


async def arun_job(
    spec: JobSpec, key: str, trigger: Trigger, body: Callable[[], Awaitable[T]]
) -> T | Skipped:
    execution = Execution(spec, key, trigger)
    lease = None
    try:
        try:
            await in_thread(execution.admit, executor="admissions")
            lease = await _atake_lock(execution)
            await in_thread(execution.start, lease)
        except _REFUSALS as refusal:
            executor = "holders" if lease else "admissions"
            return await in_thread(_refuse, execution, lease, refusal, executor=executor)
        with execution.running(lease):
            result = await body()
    except BaseException as error:
        await in_thread(execution.finish, lease, error)
        raise
    else:
        await in_thread(execution.finish, lease, None)
        return result
    finally:
        if lease:
            await lease.arelease()


def _take_lock(execution: Execution) -> Lease:
    key, terms, block = execution.key, execution.terms, weakref.ref(execution)
    try:
        return acquire(key, terms, block)
    except LockBusy as busy:
        with _next_seat(execution, busy) as request:
            seat = acquire(*request, block)
    with ExitStack() as if_interrupted:
        try:
            lease = acquire(key, terms._replace(wait=None), block)
            if_interrupted.callback(lease.release)
        finally:
            seat._drop()
        if_interrupted.pop_all()
    return lease


async def _atake_lock(execution: Execution) -> Lease:
    key, terms, block = execution.key, execution.terms, weakref.ref(execution)
    try:
        return await aacquire(key, terms, block)
    except LockBusy as busy:
        with _next_seat(execution, busy) as request:
            seat = await aacquire(*request, block)
    async with AsyncExitStack() as if_cancelled:
        try:
            lease = await aacquire(key, terms._replace(wait=None), block)
            if_cancelled.push_async_callback(lease.arelease)
        finally:
            await in_thread(seat._drop)
        if_cancelled.pop_all()
    return lease


@contextmanager
def _next_seat(execution: Execution, busy: LockBusy) -> Iterator[tuple[str, LockOptions]]:
    """The lock that makes a coalescing caller the next to run.

    That caller gives it up before its run starts, so whoever finds it taken can rely on that run.
    """
    if execution.spec.on_busy != "coalesce" or execution.must_come_back(busy):
        raise busy
    name = f"distlock:next:{digest(execution.key, execution.spec.name, execution.run.tick)}"
    try:
        yield name, execution.terms._replace(wait=0, max_hold=None, reentrant=False)
    except LockBusy as taken:
        if execution.must_come_back(taken):  # it is a copy of this message that waits
            raise
        raise Skip(f"Lock {execution.key!r} is held, and another call waits to run next.") from None


def _refuse(execution: Execution, lease: Lease | None, refusal: Exception) -> Skipped:
    if lease:
        lease.release()
    return execution.refuse(refusal)
