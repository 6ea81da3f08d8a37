"""What one thread, greenlet or asyncio task holds."""

import asyncio
from contextvars import ContextVar
from threading import get_ident
from typing import Any
from weakref import WeakKeyDictionary

from django_distlock.backends.base import Backend
from django_distlock.db import testcases
from django_distlock.locks.hold import Hold
from django_distlock.utils.process import current_process

# A context rather than a thread-local: sync_to_async runs many tasks' code on one thread, and
# those are rivals. Contexts are copied to and fro, though, so each finds its own among several.
_of_context: ContextVar[tuple["Scope", ...]] = ContextVar("distlock_scopes", default=())
_probe: ContextVar[None] = ContextVar("distlock_probe")
_of_task: "WeakKeyDictionary[object, Scope]" = WeakKeyDictionary()


class Scope:
    def __init__(self) -> None:
        self.holds: dict[tuple[Backend, str], Hold] = {}
        self.leases: dict[Any, None] = {}  # not yet released, innermost last
        self.test: object = None
        self._process, self._thread = current_process(), get_ident()
        self._token = _probe.set(None)

    def is_current(self) -> bool:
        try:
            _probe.reset(self._token)  # only the context that made a token can use it
        except ValueError:
            return False
        except RuntimeError:
            pass  # used already: we were interrupted here last time
        self._token = _probe.set(None)
        return self._process.is_current


def current_scope() -> Scope:
    task = asyncio.current_task() if asyncio._get_running_loop() else None
    scope = _scope_of_task(task) if task else _scope_of_context()
    test = testcases.current_test()
    if test is not scope.test:
        for lease in scope.leases.copy():
            lease._drop_if_orphaned(wait=task is None)
        scope.test = test
    return scope


def _scope_of_task(task: object) -> Scope:
    scope = _of_task.get(task)
    if scope is None or not scope._process.is_current:
        scope = _of_task[task] = Scope()
    return scope


def _scope_of_context() -> Scope:
    scopes, thread = _of_context.get(), get_ident()
    for scope in scopes:
        if scope._thread == thread and scope.is_current():
            return scope
    scope = Scope()
    _of_context.set((scope, *(other for other in scopes if other.holds)))
    return scope
