"""The one place that notices a fork.

A forked child must not use its parent's connections, threads or locks. It is noticed by its pid,
since uWSGI forks in C and runs none of Python's fork hooks.
"""

import os
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class Process:
    """What belongs to one process, and must be made afresh in each child."""

    def __init__(self, parent: "Process | None") -> None:
        self.pid = os.getpid()
        self.values: dict[object, Any] = {}
        self.children: dict[int, Process] = {}
        # Kept for good: collecting an inherited connection would close it for the parent too.
        self._parent = parent

    @property
    def is_current(self) -> bool:
        """False in a forked child."""
        return self is _process and self.pid == os.getpid()


_process = Process(None)


def current_process() -> Process:
    global _process
    known = _process
    if known.pid != os.getpid():
        # setdefault() gives racing threads one result. A mutex might have been forked while held.
        _process = known = known.children.setdefault(os.getpid(), Process(known))
    return known


def per_process(make: Callable[[], T]) -> Callable[[], T]:
    """A function that returns this process's own result of `make()`. Use it as a decorator.

    Threads that race may each call `make`, so it must open nothing. They all get the same result.
    """
    key = object()

    def get() -> T:
        values = current_process().values
        value: T = values[key] if key in values else values.setdefault(key, make())
        return value

    return get


if hasattr(os, "register_at_fork"):
    # Notice each fork at once. A grandchild may reuse a dead grandparent's pid, and would
    # otherwise be taken for that process.
    os.register_at_fork(after_in_child=current_process)
