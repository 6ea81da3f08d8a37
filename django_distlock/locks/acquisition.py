"""Getting a lease: every decision between the first claim and the grant or the refusal."""

import math
from collections.abc import Callable

from django_distlock.backends import get_backend
from django_distlock.backends.base import Busy, Claim, Grant, RetryLater
from django_distlock.backends.holder import Holder, read_label, this_process, write_label
from django_distlock.errors import LockBusy, LockUnavailable
from django_distlock.locks.hold import Hold
from django_distlock.locks.lease import Block, Lease
from django_distlock.locks.owner import Scope, current_scope
from django_distlock.locks.renewer import renewer
from django_distlock.locks.terms import LockOptions
from django_distlock.utils.clock import monotonic

_OUTAGE_TOLERANCE = 2.0  # a waiter sits out a restart of the server, but not an outage
_PULSE_CHECK = 0.1


class Paused(LockUnavailable):
    """An alias with a FALLBACK grants nothing for now, and that will end by itself."""


class Contender:
    """Never sleeps, so that threads and asyncio tasks can both drive it."""

    def __init__(
        self, name: str, terms: LockOptions, wake: Callable[[], object], block: Block
    ) -> None:
        self._terms, self._block = terms, block
        scope = current_scope()  # either way, since it frees what an earlier test left held
        self._scope = scope if terms.reentrant else Scope()
        self._backend = backend = get_backend(terms.backend)
        label = write_label(name, terms.holder or this_process())
        self._claim = Claim(name, label, terms.lease or backend.config.lease, wake)
        self._hold = Hold(backend, self._claim)
        self._lease: Lease | None = None
        self._give_up_at = math.inf if terms.wait is None else monotonic() + terms.wait
        self._queue = terms.wait != 0
        self._ask_at = 0.0
        self._watched: Holder | None = None
        self._failing_since: float | None = None
        self._cleared: set[str] = set()
        self._clearing_failed = False
        self._orphan: Hold | None = None

    def reenter(self) -> Lease | None:
        hold = self._scope.holds.get((self._backend, self._claim.name))
        if hold is None:
            return None
        for lease in hold.leases:  # a block that a signal ended must not count as an outer one
            lease._drop_if_orphaned()
        if hold.ended_at is not None:
            self._orphan = hold  # for `step` to release, since this may be an event loop
        return self._open_lease(hold)

    def step(self, woken: bool) -> Lease | float:
        """A lease, or how long to sleep unless woken. Raises when the wait is over."""
        if orphan := self._orphan:
            self._orphan = None
            renewer().release(orphan)
        due = woken or monotonic() >= self._ask_at or (self._watched and self._watched.is_dead)
        if due and (lease := self._ask()):
            return lease
        delay = max(self._ask_at - monotonic(), 0)
        return min(delay, _PULSE_CHECK) if self._watched else delay

    def withdraw(self, error: BaseException) -> None:
        """Leave no claim behind. Safe to repeat."""
        if self._lease:
            self._lease._drop(wait=not isinstance(error, GeneratorExit))
            if self._lease._hold is not self._hold:
                return
        self._hold.leave(self._lease)
        if not isinstance(error, (LockUnavailable, GeneratorExit)):  # those must not wait
            renewer().release(self._hold)
        if not isinstance(error, LockBusy):
            # A request that was cut short may still be on its way, and overtake that release.
            renewer().release_later(self._hold)

    def _ask(self) -> Lease | None:
        answer = self._answer()
        self._watched = None
        if isinstance(answer, Grant):
            self._hold.begin(answer, self._terms.max_hold)
            if lease := self._open_lease(self._hold):
                renewer().watch(self._hold)
                return lease
            raise LockUnavailable(f"The lease on {self._claim.name!r} ran out as it was granted.")
        over = monotonic() >= self._give_up_at or answer.retry_in < 0
        if isinstance(answer, Busy):
            rival = read_label(answer.label)[1]
            if answer.claim_id not in self._cleared and rival.is_dead:
                self._clear(answer.claim_id)
                self._ask_at = 0
                return None
            if over and self._queue and answer.ahead and not self._ask_at:
                self._ask_at = monotonic()  # a first answer may name a waiter, not the holder
                return None
            if over:
                busy = LockBusy(f"Lock {self._claim.name!r} is held by {rival}.")
                busy._holder_task_id = rival.task_id
                raise busy
            if answer.ahead == 0 and rival.is_neighbour and answer.claim_id not in self._cleared:
                self._watched = rival
        elif answer.paused and self._terms.leaves_in_pause:
            raise Paused(answer.reason)
        elif answer.paused and self._terms.wait_after_pause is not None:
            wait = max(self._terms.wait or 0, self._terms.wait_after_pause)
            self._give_up_at = max(self._give_up_at, monotonic() + answer.retry_in + wait)
            self._queue = self._queue or wait > 0
        elif over:
            raise LockUnavailable(answer.reason)
        self._ask_at = min(monotonic() + answer.retry_in, self._give_up_at)
        return None

    def _clear(self, claim_id: str) -> None:
        """Release a dead neighbour's claim. If that fails once, the next claim meets the outage."""
        try:
            self._backend.release(Claim(self._claim.name, id=claim_id))
        except LockUnavailable:
            if self._clearing_failed:
                raise
            self._clearing_failed = True
        else:
            self._cleared.add(claim_id)

    def _answer(self) -> Grant | Busy | RetryLater:
        try:
            answer = self._backend.claim(self._claim, queue=self._queue)
        except LockUnavailable as error:
            self._failing_since = self._failing_since or monotonic()
            if not self._ask_at or monotonic() > self._failing_since + _OUTAGE_TOLERANCE:
                raise
            return RetryLater(str(error), 0.1)
        self._failing_since = None
        if isinstance(answer, Grant) and answer.until <= monotonic():
            return RetryLater(f"The grant of {self._claim.name!r} came too late to use.", 0)
        return answer

    def _open_lease(self, hold: Hold) -> Lease | None:
        self._lease = lease = Lease(hold, self._scope, self._block)
        if not hold.join(lease):
            self._lease = None
            return None
        self._scope.leases[lease] = None
        self._scope.holds[self._backend, self._claim.name] = hold
        return lease
