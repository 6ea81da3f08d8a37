"""Starting the calls that are due, and ending those that are too late. Every scheduler sweeps."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress

from django.db.models import Count, F, Min, Q, QuerySet

from django_distlock.db.failures import BadValue
from django_distlock.errors import CannotSend
from django_distlock.jobs.registry import DeclaredJob
from django_distlock.jobs.spec import Controls
from django_distlock.models import Call, Kind, Run
from django_distlock.runs import calls, deaths, ledger, record, steps
from django_distlock.utils.clock import micros
from django_distlock.utils.text import describe

logger = logging.getLogger("django_distlock")

BATCH = 100  # of one job's calls in one sweep, so that other jobs get their turn
_READ_AHEAD = 8  # jobs with one due call each, which share their queries in a burst
TIME_TO_START = micros(5)  # for which a call is left to the sweep that has picked it
_WHILE_BUSY = micros(0.4)
_AFTER_A_PAUSE = micros(3600)  # the least time to start in, once its job is resumed
_FRESH_TICK = Q(kind=Kind.TICK, number=F("free"))
_WAITING, _FAILING = Q(state=Call.State.WAITING), Q(state=Call.State.FAILING)


class Starter(ABC):
    """One way to start a waiting call: a child process, or a Celery message."""

    jobs: Mapping[str, DeclaredJob]  # the declared jobs that it starts, by name
    kinds: tuple[str, ...] = (Kind.TICK, Kind.BY_HAND)
    least_life = 0.0  # the seconds for which a call does not expire, from its first start

    @abstractmethod
    def room_for(self, job: DeclaredJob, controls: Controls) -> int:
        """How many of the job's calls it can start now."""

    def prepare(self) -> None:  # noqa: B027
        """Get ready to start calls, or raise CannotSend."""

    @abstractmethod
    def start(self, call: Call) -> None:
        """Start the call, without waiting for it. It may raise CannotSend."""

    @abstractmethod
    def time_to_start(self, call: Call) -> float | None:
        """The seconds after which it is started again if no run begins. None is never."""

    def fail(self, call: Call, payload: str) -> None:  # noqa: B027
        """Tell whoever waits for a stored message that it will not be sent again."""


class Sweep:
    """Takes the next step for each call that is due. It starts only those that `starter` can."""

    def __init__(self, starter: Starter) -> None:
        self._starter = starter
        self._has_more = False
        self._singles: list[str] = []  # our jobs that have one due call, in this sweep's order
        self._ahead: dict[str, tuple[list[Call], list[Run]]] = {}  # calls, and runs in their way

    def run_once(self) -> bool:
        """Return whether more calls may be due at once. Raises LockUnavailable and CannotSend."""
        now, failure, self._has_more = ledger.now_in_micros(), None, False
        by_job = calls.rows(lambda rows: list(_summary(rows, now)))
        controls = ledger.controls_of([job for job, *_ in by_job]) if by_job else {}
        self._singles = [job for job, *_, n in by_job if n == 1 and job in self._starter.jobs]
        self._ahead = {}
        for job, expires_at, failing, ticks, _ in by_job:
            due, too_late = Q(job=job, due_at__lte=now), _FAILING | Q(expires_at__lte=now)
            if is_paused := controls[job].paused:
                too_late = _FAILING
                if expires_at < now + _AFTER_A_PAUSE:
                    _hold(job, now)
                for call in self._read(due & _WAITING & _FRESH_TICK) if ticks else ():
                    calls.skip(call, "The job is paused.")
            if failing or (expires_at <= now and not is_paused):
                for call in self._read(due & too_late):
                    self._end(call, now)
            if not is_paused and job in self._starter.jobs:
                try:
                    self._start_some(self._starter.jobs[job], controls[job], now)
                except CannotSend as error:  # the other jobs' calls may still need to expire
                    failure = error
        if failure:
            raise failure
        return self._has_more

    def _read(self, wanted: Q, most: int = BATCH) -> list[Call]:
        # The oldest first, so that a crashed tick is recovered before the next one replaces it.
        return calls.rows(lambda rows: list(rows.filter(wanted).order_by("fired_at")[:most]))

    def _end(self, call: Call, now: int) -> None:
        if call.state == Call.State.WAITING:
            calls.give_up(call, calls.why_it_expired(call))
        payload = calls.payload_of(call) if call.recover else ""
        has_task = call.job in self._starter.jobs and Kind.MESSAGE in self._starter.kinds
        if payload and not has_task and now < (call.expires_at or 0) + steps.RECOVERY_LIFE:
            return  # it is left to a starter that has the task, and so can fail it
        with suppress(BadValue):  # the ledger would refuse its record every time
            if calls.report(call):
                self._has_more = True
                if payload and has_task:
                    self._starter.fail(call, payload)

    def _start_some(self, job: DeclaredJob, controls: Controls, now: int) -> None:
        if not (room := min(self._starter.room_for(job, controls), BATCH)):
            return
        if job.spec.name not in self._ahead:
            self._read_ahead(job.spec.name, room, now)
        found, runs = self._ahead[job.spec.name]
        found = found[:room]
        try:
            for call in _unless_busy(job, found, runs):
                self._starter.prepare()
                self._start(call)
                self._has_more = self._has_more or len(found) == BATCH
        except CannotSend as error:  # they stay due, since another node's broker may work
            _note([call.pk for call in found], str(error))
            raise

    def _read_ahead(self, name: str, room: int, now: int) -> None:
        names = [name]
        if name in self._singles:
            names, room = self._singles[self._singles.index(name) :][:_READ_AHEAD], BATCH
        due = Q(job__in=names, due_at__lte=now, kind__in=self._starter.kinds)
        found = self._read(due & ~(_FAILING | Q(expires_at__lte=now)), room)
        locks = [
            record.lock_index(spec.lock_options.backend, [call.key])
            for call in found
            if call.key and not ((spec := self._starter.jobs[call.job].spec).limit or spec.has_keys)
        ]
        runs = record.unfinished(Q(running_under__in=locks)) if locks else []
        self._ahead |= {job: ([c for c in found if c.job == job], runs) for job in names}

    def _start(self, call: Call) -> None:
        now = ledger.now_in_micros()
        least = 0 if call.tries else now + micros(self._starter.least_life)
        picked = steps.due(now + TIME_TO_START, max(call.expires_at or 0, least))
        if not calls.move(call, picked | {"tries": call.tries + 1, "reason": ""}):
            return
        try:
            self._starter.start(call)
        except CannotSend as error:
            calls.put_off(call, str(error))
            raise
        except Exception as error:  # one bad job must not stop the others
            logger.error("Cannot start %s, and will try again: %s", call.job, describe(error))
            calls.put_off(call, describe(error))
            return
        # Only now, so that a sweep that dies before it has sent anything uses up nothing.
        call.sends += 1
        wait = self._starter.time_to_start(call)
        again = call.expires_at or 0 if wait is None else ledger.now_in_micros() + micros(wait)
        calls.move(call, steps.due(again, call.expires_at) | {"sends": call.sends})


def _summary(rows: QuerySet[Call], now: int) -> "QuerySet[Call, tuple[str, int, int, int, int]]":
    """For each job with calls that are due: their first expiry, and three counts. Oldest first."""
    counts = Count("job", filter=_FAILING), Count("job", filter=_FRESH_TICK)
    by_job = rows.filter(due_at__lte=now).values_list("job")
    found = by_job.annotate(first=Min("expires_at"), failing=counts[0], ticks=counts[1])
    return found.annotate(calls=Count("job")).alias(oldest=Min("due_at")).order_by("oldest")


def _note(ids: list[str], reason: str) -> None:
    unsent = Q(pk__in=ids, sends=0) & _WAITING & ~Q(reason=reason)
    calls.rows(lambda rows: rows.filter(unsent).update(reason=reason))


def _hold(job: str, now: int) -> None:
    """Nothing expires while its job is paused. A tick is skipped instead."""
    soon = Q(job=job, due_at__lte=now, expires_at__lt=now + _AFTER_A_PAUSE) & _WAITING
    calls.rows(
        lambda rows: rows.filter(soon, ~_FRESH_TICK).update(expires_at=now + 2 * _AFTER_A_PAUSE)
    )


def _unless_busy(job: DeclaredJob, found: list[Call], runs: list[Run]) -> list[Call]:
    """Leave out the calls whose lock a run has, since starting them would only cost time."""
    spec, alias = job.spec, job.spec.lock_options.backend
    if spec.limit or spec.has_keys:
        return found
    free = []
    for call in found:
        if not (holders := deaths.in_the_way(runs, alias, [call.key])):
            free.append(call)
            continue
        reason = f"Lock {call.key!r} is held by {holders[0].node} (pid {holders[0].pid})."
        if call.is_fresh_tick and spec.asks_to_skip and spec.lock_options.wait == 0:
            calls.skip(call, reason)
        else:
            later = steps.due(ledger.now_in_micros() + _WHILE_BUSY, call.expires_at)
            calls.move(call, later | {"reason": reason})
    return free
