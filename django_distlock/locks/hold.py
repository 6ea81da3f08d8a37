"""One claim's life in this process, shared by all the reentrant leases on it."""

import math
from threading import RLock, current_thread
from typing import Protocol
from weakref import WeakSet

from django_distlock.backends.base import Backend, Claim, Grant
from django_distlock.utils.clock import monotonic
from django_distlock.utils.process import current_process

# Shorter than `timers.IDLE_TIMEOUT`, so that a holder keeps the connection that it renews on.
LONGEST_RENEWAL_INTERVAL = 20.0


class Handle(Protocol):
    def _announce_loss(self, *, outermost: bool) -> None: ...
    def _drop_if_orphaned(self) -> None: ...


class Hold:
    def __init__(self, backend: Backend, claim: Claim) -> None:
        self.backend, self.claim = backend, claim
        self.process = current_process()
        self.threads = WeakSet([current_thread()])  # the acquirer, and those that check a lease
        self.token = self.epoch = 0
        self.until = self.cutoff = math.inf
        self.due = math.inf  # when to renew it or, once it is lost or ended, to release it
        self.slack = 0.0  # how much earlier it may be renewed, to join a batch
        self.renewer_delay: float | None = None  # how late the renewer came, since `extend`
        self.leases: list[Handle] = []
        self.ended_at: float | None = None
        self.noticed = False  # the renewer has seen the loss
        self.announced = False
        self.cause = ""
        self._interval = math.inf
        self.mutex = RLock()

    def begin(self, grant: Grant, max_hold: float | None) -> None:
        self.token, self.until, self.epoch = grant
        if max_hold is not None:
            self.cutoff = monotonic() + max_hold
        self.extend(grant.until)

    def extend(self, until: float) -> None:
        # A test case's claim never expires, and a reply after the deadline revives nothing.
        if until < math.inf and not self.lost:
            self.until = max(self.until, until)
            now = monotonic()
            self.due = now + min((self.until - now) / 3, LONGEST_RENEWAL_INTERVAL)
            self.slack = min(self.due - now, self.claim.lease / 3) / 4
            self.renewer_delay, self._interval = None, self.due - now

    @property
    def deadline(self) -> float:
        return min(self.until, self.cutoff)

    @property
    def lost(self) -> bool:
        """Read from the clock, so that it is right whether or not the renewer got to run."""
        if not self.cause and self.ended_at is None and monotonic() >= self.deadline:
            self.lose(self._why_it_ran_out())
        return bool(self.cause)

    def _why_it_ran_out(self) -> str:
        if self.cutoff <= self.until:
            return "it was held for max_hold"
        now = monotonic()
        delay = now - self.due if self.renewer_delay is None else self.renewer_delay
        # The renewer also wakes at the deadline, so any time past that is a delay too.
        if (delay := max(delay, now - self.until)) < self._interval:
            return "it was not renewed in time"
        return (
            f"it was not renewed in time, because the renewer could not run for {delay:.1f} s. "
            "The process was frozen, or one long call held the GIL: raise `lease` above that"
        )

    def lose(self, cause: str) -> None:
        if self.ended_at is None:
            self.cause = self.cause or cause

    def announce_loss(self) -> None:
        with self.mutex:
            if self.announced:
                return
            self.announced = True
        for position, lease in enumerate(self.leases.copy()):
            lease._announce_loss(outermost=position == 0)

    def join(self, lease: Handle) -> bool:
        with self.mutex:
            if self.ended_at is not None or self.lost:
                return False
            self.leases.append(lease)
            return True

    def leave(self, lease: Handle | None) -> bool:
        """Whether nobody is left, so that the claim is to be released. Safe to repeat."""
        with self.mutex:
            self.leases = [other for other in self.leases if other is not lease]
            if not self.leases and self.ended_at is None:
                self.ended_at = monotonic()
            return not self.leases
