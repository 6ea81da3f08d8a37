"""What one thread, greenlet or asyncio task holds."""

import asyncio
import os
from contextvars import ContextVar
from threading import current_thread
from typing import Any
from weakref import WeakKeyDictionary

from django_distlock.backends.base import Backend
from django_distlock.db import borrowing
from django_distlock.locks.hold import Hold


class Scope:
    def __init__(self, owner: object, test: object) -> None:
        self.owner, self.test = owner, test
        self.holds: dict[tuple[Backend, str], Hold] = {}
        self.leases: dict[Any, None] = {}  # not yet released, innermost last


# A context rather than a thread-local: sync_to_async runs many tasks' code on one thread, and
# those are rivals. A context is inherited, though, so a scope also names its owner.
_of_thread: ContextVar[Scope | None] = ContextVar("distlock_scope", default=None)
_of_task: WeakKeyDictionary[object, Scope] = WeakKeyDictionary()


def current_scope() -> Scope:
    task = asyncio.current_task() if asyncio._get_running_loop() else None
    scope = _of_task.get(task) if task else _of_thread.get()
    owner = (os.getpid(), current_thread())
    if scope is None or scope.owner != owner:
        scope = Scope(owner, None)
        if task:
            _of_task[task] = scope
        else:
            _of_thread.set(scope)
    test = borrowing.wrapping_test()
    if test is not scope.test:
        for lease in scope.leases.copy():
            lease._drop_if_orphaned()
        scope.test = test
    return scope
