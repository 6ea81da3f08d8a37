"""Waiting for a lease, on a thread or in a task.

If what `block` refers to is collected before the lease is released, the lease is released too.
"""

import asyncio
from contextlib import suppress
from queue import Empty

from django_distlock import backends
from django_distlock.locks.acquisition import Contender
from django_distlock.locks.lease import Block, Lease
from django_distlock.locks.terms import LockOptions
from django_distlock.utils.aio import in_thread
from django_distlock.utils.queues import SignalSafeQueue


def acquire(name: str, terms: LockOptions, block: Block = None) -> Lease:
    wakes: SignalSafeQueue[bool] = SignalSafeQueue()
    contender = Contender(name, terms, lambda: wakes.put(True), block)
    try:
        outcome = contender.reenter() or contender.step(woken=True)
        while not isinstance(outcome, Lease):
            woken = False
            with suppress(Empty):
                woken = wakes.get(timeout=outcome)
            outcome = contender.step(woken)
        return outcome
    except BaseException as error:
        try:
            contender.withdraw(error)
        except BaseException as interruption:
            contender.withdraw(interruption)
            raise
        raise


async def aacquire(name: str, terms: LockOptions, block: Block = None) -> Lease:
    loop, executor = asyncio.get_running_loop(), f"waiters-{terms.backend}"
    wakes: asyncio.Queue[bool] = asyncio.Queue()

    def wake() -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(wakes.put_nowait, True)

    if not backends.is_loaded(terms.backend):
        await in_thread(backends.get_backend, terms.backend)  # it imports a client library
    contender = Contender(name, terms, wake, block)
    try:
        if lease := contender.reenter():
            return lease
        outcome = await in_thread(contender.step, True, executor=executor)
        while not isinstance(outcome, Lease):
            timer = loop.call_later(outcome, wakes.put_nowait, False)
            woken = await wakes.get()
            timer.cancel()
            outcome = await in_thread(contender.step, woken, executor=executor)
        return outcome
    except GeneratorExit as error:  # the task is being destroyed, and cannot await
        contender.withdraw(error)
        raise
    except BaseException as error:
        await in_thread(contender.withdraw, error, executor=executor)
        raise
