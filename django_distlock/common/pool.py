"""A fixed set of connections that an exception at any point cannot leak or leave in mid-reply."""

import random
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from threading import Lock
from typing import Any, Generic, TypeVar

from django_distlock.common.clock import monotonic
from django_distlock.errors import LockUnavailable

C = TypeVar("C")

# Set by a caller that has already queued for a thread.
queued_at: ContextVar[float] = ContextVar("distlock_queued_at", default=0)


@dataclass
class _Slot(Generic[C]):
    # A plain lock rather than a semaphore or a queue: only `with` on a C lock is safe from signals.
    lock: Lock = field(default_factory=Lock)
    connection: C | None = None
    in_doubt: bool = False
    failure: str = ""
    failed_at: float = 0


class Pool(Generic[C]):
    """`make` returns an object that connects on first use and again after `disconnect`."""

    def __init__(self, make: Callable[[], C], disconnect: Callable[[C], object], size: int) -> None:
        self._make, self._disconnect = make, disconnect
        self.slots: list[_Slot[C]] = [_Slot() for _ in range(size)]
        self._closed = False

    def use(self, work: Callable[..., Any], *args: object) -> Any:
        """Call `work(connection, *args)`, queueing if every connection is taken."""
        asked = queued_at.get() or monotonic()
        for slot in self.slots:
            if not slot.lock.locked():
                break
        else:
            slot = random.choice(self.slots)
        with slot.lock:
            if slot.failed_at > asked:
                # Otherwise the last in the queue would sit through everyone's timeouts.
                raise LockUnavailable(slot.failure)
            if slot.connection is None:
                slot.connection = self._make()
            elif slot.in_doubt:
                self._disconnect(slot.connection)
            slot.in_doubt = True
            try:
                result = work(slot.connection, *args)
            except BaseException as error:
                if type(error) is LockUnavailable:
                    slot.failure, slot.failed_at = str(error), monotonic()
                self._disconnect(slot.connection)
                raise
            slot.in_doubt = False
            if self._closed:
                self.empty(slot)
            return result

    def close(self) -> None:
        """Drop every connection. A late caller, such as a retried release, connects just once."""
        self._closed = True
        for slot in self.slots:
            with slot.lock:
                self.empty(slot)

    def empty(self, slot: _Slot[C]) -> None:
        if slot.connection is not None:
            self._disconnect(slot.connection)
            slot.connection = None
