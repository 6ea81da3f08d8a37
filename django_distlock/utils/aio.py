"""Blocking calls from async code."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from threading import main_thread
from typing import TypeVar

from asgiref.sync import AsyncToSync, sync_to_async

from django_distlock.utils.clock import monotonic
from django_distlock.utils.pool import queued_at
from django_distlock.utils.process import per_process
from django_distlock.utils.threads import Workers, call_and_close_connections

T = TypeVar("T")

_THREADS = 8
_pools: Callable[[], dict[str, ThreadPoolExecutor]] = per_process(dict)
_workers_after_main_thread = per_process(lambda: Workers("async", 4 * _THREADS))


async def in_thread(call: Callable[..., T], *args: object, executor: str = "holders") -> T:
    """Run a blocking call in the thread pool named `executor`, and finish it even if cancelled.

    Each name has threads of its own, so that a crowd of waiters cannot starve a holder.
    """
    pool = _pools().get(executor) or _pools().setdefault(
        executor, ThreadPoolExecutor(_THREADS, f"distlock-{executor}")
    )
    context = copy_context()
    context.run(queued_at.set, monotonic())
    work = partial(call_and_close_connections, context.run, call, *args)
    try:
        future = pool.submit(work)
    except RuntimeError as error:
        if main_thread().is_alive() and "shutdown" not in str(error):
            raise
        future = _without_executor(work)
    return await _finish_despite_cancel(asyncio.wrap_future(future))


def _without_executor(work: Callable[[], T]) -> "Future[T]":
    """Executors take no work once the main thread has returned, though other threads go on."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    # Where no thread can start either, `run` blocks the loop, and Django must not refuse that.
    loop = asyncio.get_running_loop()
    asyncio._set_running_loop(None)
    try:
        _workers_after_main_thread().submit(run)
    finally:
        asyncio._set_running_loop(loop)
    return future


def is_under_async_to_sync() -> bool:
    return bool(getattr(AsyncToSync.executors, "current", None))


async def in_transactions_thread(call: Callable[[], T], *, executor: str) -> T:
    """Like `in_thread`, but under `async_to_sync` use the thread that called it.

    The ORM runs on that thread then, so `call` can see a transaction that is open there.
    """
    if is_under_async_to_sync():
        return await _finish_despite_cancel(asyncio.ensure_future(sync_to_async(call)()))
    return await in_thread(call, executor=executor)


async def _finish_despite_cancel(future: "asyncio.Future[T]") -> T:
    """Let a call finish even if the task is cancelled, so that its effects can then be undone."""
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
    """Shut down the thread pools without waiting. The next call makes new ones."""
    while _pools():
        _pools().popitem()[1].shutdown(wait=False)
