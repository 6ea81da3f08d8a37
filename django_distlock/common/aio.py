"""Blocking calls from async code."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

from django_distlock.common.threads import at_fork

T = TypeVar("T")

_THREADS = 8
_pools: dict[str, ThreadPoolExecutor] = {}
at_fork(after_in_child=_pools.clear)


async def in_thread(call: Callable[..., T], *args: object, lane: str = "holders") -> T:
    """Finish the call even if the task is cancelled, so that its effects can then be undone.

    Each lane has threads of its own, so that a crowd of waiters cannot starve a holder.
    """
    pool = _pools.get(lane) or _pools.setdefault(
        lane, ThreadPoolExecutor(_THREADS, f"distlock-{lane}")
    )
    future = asyncio.wrap_future(pool.submit(copy_context().run, call, *args))
    cancelled = None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        future.exception()  # or asyncio would log it as never retrieved
        raise cancelled
    return future.result()


def stop_threads() -> None:
    while _pools:
        _pools.popitem()[1].shutdown(wait=False)
