"""Noticing that a run's process has died, whether or not its job is called again."""

import threading
from dataclasses import dataclass
from datetime import datetime

from django.db.models import Q

from django_distlock import conf
from django_distlock.backends import get_backend
from django_distlock.backends.base import LockState
from django_distlock.errors import LockUnavailable
from django_distlock.jobs import crashes, ledger
from django_distlock.jobs.spec import JobSpec
from django_distlock.models import Run
from django_distlock.operations.locks import backend_status, renewal_interval
from django_distlock.utils.clock import monotonic

INTERVAL = 0.5
_TIME_TO_STORE = 1.0  # for a live holder to store `lost`, once it has noticed
_RECENT = 3.0  # a claim that was last seen before that may have been renewed since
_MOST_BY_NAME = 4  # for more locks than that, one request for all of them is cheaper
_FORGET_AFTER = 60.0
_DIED = "Its process ended before it recorded an end."


@dataclass
class _Sighting:
    """What is known about one run's process. Times are on `clock.monotonic`."""

    seen_at: float  # when it last showed that it is alive, or when we began to look for it
    dead_at: float  # from when its silence means death
    lock: LockState | None = None
    heartbeat: datetime | None = None
    missing: bool = False
    looked_at: float = 0


class CrashWatch:
    """Records a crash once a run's claim has expired, and no live holder has reported the loss.

    One thread calls `look` again and again, and a stopping scheduler adds a last call, which may
    overlap. Any thread may call `is_dead`.

    Args:
        only: The one job to watch, which need not be declared. Default: all jobs.
    """

    def __init__(self, only: JobSpec | None = None) -> None:
        self._only = only
        self._sightings: dict[int, _Sighting] = {}  # by the run's id
        self._dead: dict[int, float] = {}  # when each run was found dead, by its id
        self._doubted: set[int] = set()  # runs that another process has marked as crashed
        self._mutex = threading.Lock()

    def is_dead(self, run: Run) -> bool:
        """Whether a `crashed` run has really died. If that is not known yet, start to find out.

        The lock's next holder marks a run as crashed at once, even after a flush of Redis.
        """
        with self._mutex:
            if run.pk not in self._dead:
                self._doubted.add(run.pk)
            return run.pk in self._dead

    def look(self) -> None:
        """Compare the unfinished runs with the backends' claims. Raises LockUnavailable."""
        with self._mutex:
            doubted, self._doubted = self._doubted, set()
        wanted = Q(running_under__gte="") | Q(pk__in=doubted)
        if self._only:
            wanted &= Q(job=self._only.name)
        try:
            runs = ledger.runs(lambda rows: list(rows.filter(wanted).defer("error")))
        except LockUnavailable:
            self._sightings.clear()  # a live holder could not have stored `lost` either
            raise
        runs = [run for run in runs if run.backend in conf.aliases()]
        claims = {
            alias: _claims(alias, [run for run in runs if run.backend == alias])
            for alias in {run.backend for run in runs}
        }
        dead = []
        for run in runs:
            if (locks := claims[run.backend]) is None:
                self._sightings.pop(run.pk, None)
            elif self._has_died(run, locks.get(run.claim)):
                dead.append(run)
        self._forget_old()
        failure = None
        for run in dead:
            try:
                self._record(run)
            except LockUnavailable as error:  # a frozen holder's transaction may lock its row
                failure = LockUnavailable(f"Cannot mark a run of {run.job!r} as crashed: {error}")
        if failure:
            raise failure

    def _has_died(self, run: Run, lock: LockState | None) -> bool:
        now = monotonic()
        known = self._sightings.setdefault(run.pk, _Sighting(-_FORGET_AFTER, 0))
        known.looked_at = now
        if lock:
            known.seen_at, known.lock, known.missing = now, lock, False
            known.dead_at = now + (lock.expires_in or 0) + _TIME_TO_STORE
        elif run.status == Run.Status.LOST and run.finished_at != known.heartbeat:
            known.seen_at, known.heartbeat, known.missing = now, run.finished_at, False
            known.dead_at = now + 3 * crashes.HEARTBEAT + _TIME_TO_STORE
        elif not known.missing:
            known.missing = True
            patience = _TIME_TO_STORE
            if now > known.seen_at + _RECENT:  # we do not know when its claim would have expired
                patience += renewal_interval(run, self._only) + _TIME_TO_STORE
            known.dead_at = max(known.dead_at, now + patience)
        if known.lock and known.lock.holder.is_dead:  # it ran on this host
            return True
        return known.missing and now >= known.dead_at

    def _record(self, run: Run) -> None:
        if cause := crashes.forced_release(run):
            crashes.record_given_up(run, cause)
        elif run.status != Run.Status.CRASHED and not crashes.record_crash(run, _DIED):
            return  # its row has changed, so it may be alive
        sighting = self._sightings.pop(run.pk, None)
        with self._mutex:
            self._dead[run.pk] = monotonic()
        if sighting and sighting.lock and not sighting.missing:
            get_backend(run.backend).evict(sighting.lock.name, run.claim)

    def _forget_old(self) -> None:
        before = monotonic() - _FORGET_AFTER
        sightings = self._sightings.copy()  # an overlapping look may change them
        self._sightings = {pk: s for pk, s in sightings.items() if s.looked_at > before}
        with self._mutex:
            self._dead = {pk: at for pk, at in self._dead.items() if at > before}


def _claims(alias: str, runs: list[Run]) -> dict[str, LockState] | None:
    """The held locks by claim. None if the backend is failing, or a fallback is pausing."""
    found = {}
    names = {name for run in runs for name in crashes.lock_names(run)}
    for name in [None] if len(names) > _MOST_BY_NAME else names:
        status = backend_status(name, alias)
        if status.error or status.switching:
            return None
        found.update({lock.claim_id: lock for lock in status.locks})
    return found
