"""Locks that live in this process, while a test is inside `testing.in_memory()`."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from threading import RLock
from typing import Any

from django_distlock import conf
from django_distlock.backends.base import Backend, Busy, Claim, Grant, LockState
from django_distlock.backends.holder import read_label
from django_distlock.errors import LockBusy
from django_distlock.utils.clock import monotonic

_tokens = count(1)


class MemoryClaim(Claim):
    """A place in a list. It never expires, since its holder cannot die without the list."""

    backend: "MemoryBackend"
    token, granted_at, revoked = 0, 0.0, False

    def poll(self, *, queue: bool) -> Grant | Busy:
        with self.backend.mutex:
            claims = self.backend.queues[self.name]
            if self not in claims and (queue or not claims):
                claims.append(self)
            if claims[0] is not self:
                return Busy(claims[0].id, claims[0].label, retry_in=1)
            self.token, self.granted_at = next(_tokens), monotonic()
            return Grant(self.token, math.inf)

    def holds(self) -> bool:
        return self.backend.queues[self.name][:1] == [self] and not self.revoked

    def release(self) -> None:
        self.backend.evict(self.name, self.id)


class MemoryBackend(Backend):
    claim_class = MemoryClaim

    def __init__(self, alias: str) -> None:
        super().__init__(conf.AliasConfig(alias, f"{__name__}.MemoryBackend", {}, 30, ""))
        self.mutex = RLock()
        self.queues: dict[str, list[MemoryClaim]] = defaultdict(list)

    def renew(self, claims: Sequence[MemoryClaim], timeout: float) -> dict[str, float]:
        return {claim.id: math.inf for claim in claims if claim.holds()}

    def evict(self, name: str, claim_id: str) -> None:
        with self.mutex:
            claims = self.queues[name] = [each for each in self.queues[name] if each.id != claim_id]
        if claims:
            claims[0].wake()

    def revoke(self, name: str, claim_id: str) -> bool:
        holders = [claim for claim in self.queues[name][:1] if claim.id == claim_id]
        for claim in holders:
            claim.revoked = True
        return bool(holders)

    def inspect(self, name: str | None = None) -> list[LockState]:
        with self.mutex:
            queues = self.queues.values() if name is None else [self.queues[name]]
            return [_state(*claims) for claims in queues if claims]


def _state(first: MemoryClaim, *waiters: MemoryClaim) -> LockState:
    holder, held_for = read_label(first.label)[1], monotonic() - first.granted_at
    return LockState(
        first.name, first.id, holder, first.token, held_for, None, len(waiters), first.revoked
    )


class Memory:
    """The locks of one `in_memory()` block."""

    def __init__(self) -> None:
        self._backends: dict[str, MemoryBackend] = {}
        self._row_locks: dict[str, Any] = {}

    def backend(self, alias: str) -> MemoryBackend:
        return self._backends.get(alias) or self._backends.setdefault(alias, MemoryBackend(alias))

    @contextmanager
    def row_lock(self, name: str, wait: float | None) -> Iterator[None]:
        """Stands in for the row lock of `transaction_lock` and `lease.atomic()`."""
        lock = self._row_locks.setdefault(name, RLock())
        if not lock.acquire(timeout=-1 if wait is None else wait):
            raise LockBusy(f"Another transaction holds the row lock on {name!r}.")
        try:
            yield
        finally:
            lock.release()


blocks: list[Memory] = []  # those that are open, on any thread. The last one counts.
