"""The one thread that keeps time for every hold in the process.

It never waits on a server or on a user's callback: those run as errands on short-lived threads,
so that a silent backend delays neither another's renewals nor the news of a loss.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from queue import Empty
from threading import RLock

from django_distlock.backends.base import Backend
from django_distlock.common.clock import monotonic
from django_distlock.common.mailbox import Mailbox
from django_distlock.common.process import per_process
from django_distlock.common.threads import OnDemand, spawn
from django_distlock.errors import LockUnavailable
from django_distlock.locks.hold import Hold

logger = logging.getLogger("django_distlock")

Errand = Callable[[Backend, list[Hold]], None]
GONE = "its claim was revoked or is gone from the backend"
_RELEASE_RETRY = 0.25


class _Renewer:
    def __init__(self) -> None:
        self._holds: dict[Hold, None] = {}
        self._under_way: set[tuple[Errand, Backend]] = set()
        self._alarm = math.inf
        # Callers may be hit by a signal at any point, so they take only locks written in C.
        self._mutex = RLock()
        self._pokes: Mailbox[None] = Mailbox()
        self._thread = OnDemand("renewer", self._sleep_or_act, lambda: True)

    def watch(self, hold: Hold) -> None:
        self._holds[hold] = None
        self._wake_at(min(hold.due, hold.deadline))
        self._thread.start()

    def release(self, hold: Hold) -> None:
        """Release an ended hold's claim now or, failing that, in the background."""
        try:
            hold.backend.release(hold.claim)
        except LockUnavailable as error:
            logger.warning("Lock %r will be released later: %s", hold.claim.name, error)
            self.release_later(hold)
        else:
            self._holds.pop(hold, None)

    def release_later(self, hold: Hold) -> None:
        hold.due = monotonic() + _RELEASE_RETRY
        self.watch(hold)

    def _wake_at(self, when: float) -> None:
        with self._mutex:
            if when < self._alarm:
                self._pokes.put(None)
                self._alarm = when

    def _sleep_or_act(self) -> None:
        with self._mutex:
            delay = self._alarm - monotonic()
            if delay <= 0:
                self._alarm = math.inf
        if delay > 0:
            with suppress(Empty):
                self._pokes.get(timeout=min(delay, 3600))
            return
        try:
            self._act()
        except Exception:  # for one, the process may be out of threads
            logger.exception("The lock renewer failed, and will try again.")
            self._wake_at(monotonic() + _RELEASE_RETRY)

    def _act(self) -> None:
        now, alarm = monotonic(), math.inf
        errands: dict[tuple[Errand, Backend], list[Hold]] = defaultdict(list)
        for hold in self._holds.copy():
            for lease in hold.leases:
                lease._drop_if_orphaned()
            if hold.ended_at is None and not hold.lost:
                errand, early = self._renew, hold.slack
                alarm = min(alarm, hold.deadline)
            else:
                errand, early = self._release, 0
                if hold.ended_at is None and not hold.noticed:
                    # The holder gets a moment to stop before the lock is handed on.
                    hold.due = now + min(hold.claim.lease / 3, 1)
                    spawn("loss", self._announce, hold)
                    hold.noticed = True
            if hold.due - early <= now:
                errands[errand, hold.backend].append(hold)
            elif hold.due < alarm:
                alarm = hold.due
        self._wake_at(max(alarm, now + 0.005))
        for key, holds in errands.items():
            if key not in self._under_way:
                self._under_way.add(key)
                try:
                    spawn("errand", self._run_errand, *key, holds)
                except RuntimeError:
                    self._under_way.discard(key)
                    raise

    def _run_errand(self, errand: Errand, backend: Backend, holds: list[Hold]) -> None:
        try:
            errand(backend, holds)
        except Exception as error:
            if isinstance(error, LockUnavailable):
                level = logging.WARNING if errand == self._renew else logging.DEBUG
                logger.log(level, "Cannot reach the backend of %d lock(s): %s", len(holds), error)
            else:
                logger.exception("%s failed.", backend.config)
            for hold in holds:
                hold.due, hold.slack = monotonic() + min(hold.claim.lease / 10, 1), 0
        finally:
            self._under_way.discard((errand, backend))
            self._wake_at(monotonic())

    def _renew(self, backend: Backend, holds: list[Hold]) -> None:
        timeout = min(hold.claim.lease for hold in holds) / 5
        renewed = backend.renew([hold.claim for hold in holds], timeout)
        for hold in holds:
            if hold.claim.id in renewed:
                hold.extend(renewed[hold.claim.id])
            elif not hold.lost:
                hold.lose(GONE)

    def _release(self, backend: Backend, holds: list[Hold]) -> None:
        now = monotonic()
        for hold in holds:
            if now > (hold.ended_at or hold.deadline) + 2 * hold.claim.lease:
                backend.abandon(hold.claim)
                self._holds.pop(hold, None)
        for hold in holds:
            if hold in self._holds:
                backend.release(hold.claim)
                self._holds.pop(hold, None)

    def _announce(self, hold: Hold) -> None:
        hold.announce_loss()
        hold.due = monotonic()
        self._wake_at(hold.due)


renewer = per_process(_Renewer)
