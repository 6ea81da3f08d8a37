"""The one thread that keeps time for every hold in the process.

It never waits on a server or on a user's callback: those run as errands on short-lived threads,
so that a silent backend delays neither another's renewals nor the news of a loss.
"""

import atexit
import logging
import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from threading import current_thread

from django_distlock.backends import is_retired
from django_distlock.backends.base import Backend
from django_distlock.db import private
from django_distlock.errors import LockUnavailable
from django_distlock.locks.hold import LONGEST_RENEWAL_INTERVAL, Hold
from django_distlock.utils import logs
from django_distlock.utils.clock import monotonic
from django_distlock.utils.process import per_process
from django_distlock.utils.threads import LazyThread, Workers
from django_distlock.utils.timers import Alarm

logger = logging.getLogger("django_distlock")
background_logger = logs.BackgroundLogger()

Errand = Callable[[Backend, list[Hold]], None]
GONE = "its claim was revoked or is gone from the backend"
_RELEASE_RETRY = 0.25


class _Renewer:
    def __init__(self) -> None:
        self._holds: dict[Hold, None] = {}
        self._under_way: set[tuple[Errand, Backend]] = set()
        self._alarm = Alarm()
        self._thread = LazyThread("renewer", self._sleep_or_act, lambda: True)
        self._errands = Workers("errand", 64)  # two for each backend, at most
        self._announcers = Workers("loss", 16)

    def watch(self, hold: Hold) -> None:
        self._holds[hold] = None
        self._alarm.ring_by(min(hold.due, hold.deadline))
        self._thread.start()

    def release(self, hold: Hold) -> None:
        """Release an ended hold's claim now or, failing that, in the background."""
        try:
            hold.backend.release(hold.claim)
        except LockUnavailable as error:
            self.release_later(hold)
            logger.warning("Lock %r will be released later: %s", hold.claim.name, error)
        else:
            self._holds.pop(hold, None)

    def release_later(self, hold: Hold) -> None:
        hold.due = monotonic() + _RELEASE_RETRY
        self.watch(hold)

    def release_all(self) -> None:
        """Release what the process still holds as it exits, so that nobody waits for a lease."""
        unreachable = set()
        for hold in self._holds.copy():
            # A daemon thread goes on working until the interpreter is torn down.
            in_use = any(each.is_alive() for each in hold.threads.copy() - {current_thread()})
            if in_use and hold.ended_at is None:
                continue
            self._holds.pop(hold, None)
            if hold.backend in unreachable or is_retired(hold.backend):
                continue
            hold.announced = True  # the exit is no news
            hold.lose("the process is exiting")
            try:
                hold.backend.release(hold.claim)
            except LockUnavailable as error:
                unreachable.add(hold.backend)
                background_logger.warning("Lock %r is left to expire: %s", hold.claim.name, error)

    def _sleep_or_act(self) -> None:
        try:
            if self._alarm.wait():
                self._act()
        except Exception:
            background_logger.exception("The lock renewer failed, and will try again.")
            self._alarm.ring_by(monotonic() + _RELEASE_RETRY)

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
                    hold.noticed = True
                    self._announcers.submit(partial(self._announce, hold))
            if hold.due - early <= now:
                errands[errand, hold.backend].append(hold)
                if hold.renewer_delay is None:
                    hold.renewer_delay = now - hold.due
            elif hold.due < alarm:
                alarm = hold.due
        self._alarm.ring_by(max(alarm, now + 0.005))
        for key, holds in errands.items():
            if key not in self._under_way:
                self._under_way.add(key)
                self._errands.submit(partial(self._run_errand, *key, holds))

    def _run_errand(self, errand: Errand, backend: Backend, holds: list[Hold]) -> None:
        started = monotonic()
        try:
            errand(backend, holds)
        except Exception as error:
            if isinstance(error, LockUnavailable):
                level = logging.WARNING if errand == self._renew else logging.DEBUG
                message = "Cannot reach the backend of %d lock(s): %s"
                background_logger.log(level, message, len(holds), str(error))
            else:
                background_logger.exception("%s failed.", backend.config)
            for hold in holds:
                hold.due, hold.slack = started + min(hold.claim.lease / 10, 1), 0
        finally:
            self._under_way.discard((errand, backend))
            self._alarm.ring_by(monotonic())

    def _renew(self, backend: Backend, holds: list[Hold]) -> None:
        # Half of what the shortest lease has left, which leaves time to try a new connection.
        live = [
            h for h in self._holds.copy() if h.backend is backend and not (h.ended_at or h.lost)
        ]
        time_left = min(hold.until for hold in live or holds) - monotonic()
        timeout = min(max(time_left / 2, 0.05), max(LONGEST_RENEWAL_INTERVAL, backend.timeout))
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
        try:
            hold.announce_loss()
        except BaseException:  # such as a callback's SystemExit, which must not end a shared thread
            background_logger.exception("Cannot announce the loss of %r.", hold.claim.name)
        hold.due = monotonic()
        self._alarm.ring_by(hold.due)


renewer = per_process(_Renewer)


@atexit.register
def _leave_nothing_behind() -> None:
    renewer().release_all()
    private.end_abandoned_sessions()
    logs.flush(timeout=1)
