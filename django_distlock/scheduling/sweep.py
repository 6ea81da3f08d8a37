"""Starting the calls that are owed. Every scheduler sweeps, and a compare-and-set picks one."""

import logging
import os
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto

from django.db.models import Q

from django_distlock import conf, signals
from django_distlock.db import orm
from django_distlock.db.failures import BadValue
from django_distlock.jobs import crashes, ledger, owed, run_rows
from django_distlock.jobs.calls import localise_tick
from django_distlock.jobs.registry import DeclaredJob, declared_jobs
from django_distlock.jobs.spec import Controls
from django_distlock.jobs.ticks import from_micros, to_micros
from django_distlock.models import OwedRun, Run
from django_distlock.scheduling.loop import CannotSend
from django_distlock.scheduling.watch import CrashWatch
from django_distlock.utils.clock import micros
from django_distlock.utils.text import describe, digest, printable

logger = logging.getLogger("django_distlock")

_MOST_ROWS = 400  # in one sweep, so that its queries stay within SQLite's limits
_LONGEST_WAIT = 300  # seconds between the starts of a call that never answers


class Starter(ABC):
    """One way to start an owed call: a child process, a Celery message or a waiting cron line."""

    #: The declared jobs that it starts, by name.
    jobs: Mapping[str, DeclaredJob]

    @abstractmethod
    def can_start(self, row: OwedRun, controls: Controls) -> bool:
        """Whether it can start this row now. It may raise CannotSend."""

    @abstractmethod
    def start(self, row: OwedRun) -> None:
        """Start the call, without waiting for it. It may raise CannotSend."""

    def time_to_start(self, row: OwedRun) -> float:
        """The seconds after which the row is started again, if its run has not begun."""
        return owed.TIME_TO_START

    def starting(self) -> Sequence[OwedRun]:
        """The rows whose calls are known to be on their way, however slowly."""
        return ()

    def give_up(self, row: OwedRun, message: str, reason: str) -> None:  # noqa: B027
        """Tell whoever waits for a stored message that it will not be sent again."""


class Step(Enum):
    WAIT = auto()
    HOLD = auto()  # wait, and put off the row's expiry
    START = auto()
    RECOVER = auto()  # allow one more run, and then decide again
    DONE = auto()  # nothing more is owed
    SKIP = auto()  # a routine skip of a scheduled tick
    EXPIRE = auto()
    GIVE_UP = auto()  # the budget is spent


@dataclass
class Facts:
    """What the sweep knows about one row."""

    row: OwedRun
    now: int
    runs: list[Run] = field(default_factory=list)  # those of its attempt that started, oldest first
    last_run_is_dead: bool = False
    paused: bool = False
    busy: str = ""  # names the run that has its lock
    skips_if_busy: bool = False


def next_step(facts: Facts) -> Step:
    """Say what to do with an owed call."""
    row, runs = facts.row, facts.runs
    if any(run.status == Run.Status.SUCCEEDED for run in runs):
        return Step.DONE
    if runs:
        last = runs[-1]
        if last.running_under is not None:
            return Step.WAIT
        # A lost run that must not be recovered removes its row before it stores its end.
        if last.status not in (Run.Status.CRASHED, Run.Status.LOST) or not row.budget:
            return Step.DONE
        if len(runs) > row.crashes:
            if last.status == Run.Status.CRASHED and not facts.last_run_is_dead:
                return Step.WAIT
            return Step.RECOVER if len(runs) <= row.budget else Step.GIVE_UP
    if row.kind == OwedRun.Kind.TICK and (facts.paused or (facts.busy and facts.skips_if_busy)):
        return Step.SKIP
    if facts.paused:
        return Step.HOLD
    if facts.now >= row.expires:
        return Step.EXPIRE
    return Step.WAIT if facts.busy else Step.START


class Sweep:
    """Takes the next step for each owed call. It starts only those that its `Starter` can."""

    def __init__(self, starter: Starter, watch: CrashWatch) -> None:
        self._starter, self._watch = starter, watch
        self._after = ""  # with many rows, the id at which the last sweep stopped

    def run_once(self, only: str | None = None) -> None:
        """Sweep the rows, or `only` the one with that id. Raises LockUnavailable and CannotSend."""
        now = to_micros(ledger.now())
        for row in self._starter.starting():
            # Keep other nodes from starting it too. Once the call has changed it, this fails.
            if now < row.not_before < now + micros(owed.TIME_TO_START / 2):
                owed.compare_and_set(row, not_before=now + micros(owed.TIME_TO_START))
        due = Q(not_before__lte=now) & (Q(pk=only) if only else Q(pk__gt=self._after))
        found = owed.rows(
            lambda rows: list(rows.defer("message").filter(due).order_by("pk")[:_MOST_ROWS])
        )
        self._after = found[-1].pk if len(found) == _MOST_ROWS else ""
        if not found:
            return
        # The oldest first, so that a crashed tick is recovered before the next one replaces it.
        found.sort(key=lambda row: row.fired_at)
        controls, failure = ledger.controls_of({row.job for row in found}), None
        for facts in self._gather(found, now, controls):
            try:
                self._act(facts, controls[facts.row.job])
            except CannotSend as error:  # the other rows may still need to expire
                failure = error
        if failure:
            raise failure

    def _gather(
        self, rows: list[OwedRun], now: int, controls: Mapping[str, Controls]
    ) -> list[Facts]:
        wanted = Q(task_id__in={row.task_id for row in rows}) | Q(running_under__gte="")
        runs = ledger.runs(lambda found: list(found.filter(wanted).defer("error").order_by("pk")))
        # Nobody records the end of a run whose alias has been removed, so it must block nothing.
        watched = [run for run in runs if run.backend in conf.aliases()]
        unfinished = [run for run in watched if run.running_under is not None]
        # A run with `limit` or `keys` is left to the lock, unless it has lost that and lives on.
        holders = {r.key: r for r in unfinished if r.running_under or r.status == Run.Status.LOST}
        # For a call whose key is not known yet, only this can tell that its last run lives on.
        lost = {run.job: run for run in holders.values() if run.status == Run.Status.LOST}
        started = defaultdict(list)
        for run in runs:
            if run.series is not None:
                started[run.job, run.task_id, run.retries].append(run)
        gathered = []
        for row in rows:
            facts = Facts(row, now, paused=controls[row.job].paused)
            ours = started[row.job, row.task_id, row.retries]
            facts.runs = [run for run in ours if str(run.attempt).startswith(row.attempt)]
            if len(facts.runs) > row.crashes and facts.runs[-1].status == Run.Status.CRASHED:
                facts.last_run_is_dead = self._watch.is_dead(facts.runs[-1])
            if holder := (holders.get(row.key) if row.key else lost.get(row.job)):
                facts.busy = f"Lock {holder.key!r} is held by {holder.node} (pid {holder.pid})."
            if job := self._starter.jobs.get(row.job):
                facts.skips_if_busy = job.spec.skips_busy_ticks and job.spec.lock_options.wait == 0
            gathered.append(facts)
        return gathered

    def _act(self, facts: Facts, controls: Controls) -> None:
        row, step = facts.row, next_step(facts)
        if step is Step.RECOVER and crashes.forced_release(facts.runs[-1]):
            step = Step.DONE
        if step is Step.RECOVER:
            expires = facts.now + micros(owed.RECOVERY_LIFE.total_seconds())
            recovery = {"kind": OwedRun.Kind.RECOVERY, "expires": expires, "tries": 0, "reason": ""}
            if owed.compare_and_set(row, crashes=len(facts.runs), **recovery):
                self._act(facts, controls)
        elif step is Step.START:
            if self._starter.can_start(row, controls):
                self._start(facts)
        elif step is Step.HOLD:
            expires = facts.now + micros(owed.BY_HAND_LIFE.total_seconds())
            if row.expires < expires - micros(60):
                owed.compare_and_set(row, expires=expires)
        elif step is Step.DONE:
            owed.compare_and_delete(row)
        elif step is not Step.WAIT:
            self._drop(step, facts)

    def _drop(self, step: Step, facts: Facts) -> None:
        """Report before deleting. A failure in between then repeats the report, and loses none."""
        row, message = facts.row, None
        if row.route == OwedRun.Route.MESSAGE:
            if row.job in self._starter.jobs:
                message = owed.message_of(row)
            elif facts.now < row.expires + micros(owed.RECOVERY_LIFE.total_seconds()):
                return  # wait for a starter that has the task, and so can fail it
        if owed.compare_and_set(row, not_before=facts.now + micros(owed.TIME_TO_START)):
            with suppress(BadValue):  # the log has it, and the ledger would refuse it every time
                self._report_end(step, facts)
            if owed.compare_and_delete(row) and message:
                spent = f"It has used up recover={row.budget}."
                reason = spent if step is Step.GIVE_UP else _why_it_expired(facts)
                self._starter.give_up(row, message, reason)

    def _start(self, facts: Facts) -> None:
        row, now = facts.row, facts.now
        not_before = now + micros(self._starter.time_to_start(row))
        if row.tries and not row.reason:  # the last try neither ran nor said why, as may the next
            backoff = min(owed.TIME_TO_START * 2 ** min(row.tries, 10), _LONGEST_WAIT)
            not_before = max(not_before, min(now + micros(backoff), row.expires))
        # A run that was counted as a crash may have woken and withdrawn its start. With too high
        # a count, a skipped call would take the row for a later run's, and never remove it.
        next_try = {"crashes": len(facts.runs), "tries": row.tries + 1, "reason": ""}
        if not owed.compare_and_set(row, not_before=not_before, **next_try):
            return
        try:
            self._starter.start(row)
        except CannotSend as error:
            owed.postpone(row, row.key, str(error))
            raise
        except Exception as error:  # one bad job must not stop the others
            logger.error("Cannot start %s, and will try again: %s", row.job, describe(error))
            owed.postpone(row, row.key, describe(error))

    def _report_end(self, step: Step, facts: Facts) -> None:
        row = facts.row
        if step is Step.GIVE_UP:
            message = "%s (key %r) has died %d times, and recover=%d is used up. It is given up."
            logger.error(message, printable(row.job), row.key, len(facts.runs), row.budget)
        elif step is Step.SKIP:
            _record_skip(facts, "The job is paused." if facts.paused else facts.busy, dropped=False)
        elif step is Step.EXPIRE:
            _record_skip(facts, _why_it_expired(facts), dropped=True)


def _why_it_expired(facts: Facts) -> str:
    row = facts.row
    what = {
        OwedRun.Kind.TICK: "The next tick came before this one could start, so it is dropped.",
        OwedRun.Kind.BY_HAND: "It was asked for by hand, but could not start in time.",
        OwedRun.Kind.RECOVERY: "It was to be recovered, but could not start in time.",
    }[OwedRun.Kind(row.kind)]
    if row.tries:
        cause = "It was started or sent, but no run began. If it is in a queue, it may yet run."
    elif row.route == OwedRun.Route.COMMAND:
        cause = "No copy of its cron line was waiting."
    else:
        cause = "No scheduler that may run it was alive and had room for it."
    return f"{what} {facts.busy or row.reason or cause}"


def _record_skip(facts: Facts, reason: str, *, dropped: bool) -> None:
    row, now = facts.row, orm.stored(from_micros(facts.now))
    level = logging.WARNING if dropped else logging.INFO
    logger.log(level, "Skipped %s (key %r): %s", printable(row.job), row.key, printable(reason))
    run = Run(job=row.job, key=row.key, node=conf.node(), pid=os.getpid())
    run.task_id, run.retries, run.started_at, run.finished_at = row.task_id, row.retries, now, now
    run.status, run.reason, run.error = Run.Status.SKIPPED, reason, reason if dropped else ""
    # No copy of the call matches this attempt, and a second report of the row cannot store it.
    run.attempt, run.claim = f"{digest('skip', row.pk, row.expires)}.0:0", os.urandom(16).hex()
    if facts.runs:
        run.tick = facts.runs[0].tick
    elif row.kind == OwedRun.Kind.TICK:
        run.tick = orm.stored(from_micros(row.fired_at))
    ledger.add_job(row.job)
    if not run_rows.insert_run(run):
        if job := declared_jobs().get(run.job):
            localise_tick(run, job.spec)
        signals.run_skipped.send_robust(Run, run=run)
