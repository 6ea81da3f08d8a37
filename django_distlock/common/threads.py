"""Background threads, and what a fork does to them."""

import _thread
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty
from threading import Lock, Thread, get_ident, main_thread
from typing import Any

from django_distlock.common.mailbox import Mailbox

_inherited: list[object] = []


def spawn(name: str, target: Callable[..., object], *args: object) -> None:
    def start() -> None:
        Thread(target=target, args=args, name=f"distlock-{name}", daemon=True).start()

    if threading.get_ident is not get_ident:
        # The thread would be a greenlet that waits on real locks, and so freezes all the others.
        raise RuntimeError("Call gevent's monkey.patch_all() before Django loads django_distlock.")
    if get_ident() != main_thread().ident:
        return start()
    # A signal in the middle of Thread.start() raises KeyError, or kills the new thread.
    outcome: Mailbox[Exception | None] = Mailbox()

    def start_and_report() -> None:
        try:
            start()
        except Exception as error:
            outcome.put(error)
        else:
            outcome.put(None)

    _thread.start_new_thread(start_and_report, ())
    with suppress(Empty):  # no new thread runs while the interpreter exits
        if error := outcome.get(timeout=1):
            raise error


def at_fork(**hooks: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def per_process() -> dict[str, Any]:
    """A cache that a forked child finds empty.

    The child must neither use its parent's connections nor let them be collected.
    """
    cache: dict[str, Any] = {}

    def set_aside() -> None:
        _inherited.extend(cache.values())
        cache.clear()

    at_fork(after_in_child=set_aside)
    return cache


class OnDemand:
    """At most one thread, which calls `run` once and then again while it is `needed`."""

    def __init__(self, name: str, run: Callable[[], object], needed: Callable[[], object]) -> None:
        self._name, self._run, self._needed = name, run, needed
        self._baton = Lock()

    def start(self) -> None:
        """Call this after making it `needed`, so that a thread on its way out sees the work."""
        if not self._baton.locked():
            spawn(self._name, self._main)

    def _main(self) -> None:
        while self._baton.acquire(blocking=False):
            try:
                self._run()
            finally:
                self._baton.release()
            if not self._needed():
                return
