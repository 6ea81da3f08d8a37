"""`run_locked --recover`: a skipped copy of a cron line waits, and takes over after a crash.

A run covers itself with an `OwedRun` row. Each waiting copy sweeps that row, as a scheduler would,
and the sweep's compare-and-set picks one of them.
"""

import logging
import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from django.db.models import Q
from django.utils import timezone

from django_distlock import conf, signals
from django_distlock.errors import LockUnavailable
from django_distlock.jobs import ledger, origins, owed
from django_distlock.jobs.decisions import Facts, NotRun, Outcome, Skipped, decide
from django_distlock.jobs.spec import Controls, JobSpec, Message, Trigger, matches_node
from django_distlock.jobs.ticks import to_micros
from django_distlock.locks.lock import current_lease
from django_distlock.management.program.outages import Outages
from django_distlock.models import OwedRun, Run
from django_distlock.operations.locks import backend_status
from django_distlock.scheduling import watch
from django_distlock.scheduling.sweep import Starter, Sweep
from django_distlock.utils.text import printable

logger = logging.getLogger("django_distlock")

T = TypeVar("T")

_CALL_AGAIN_AFTER = 1.0


def new_task_id(argv: Sequence[str]) -> str:
    """A task id that all copies of this command line begin in the same way."""
    if not (fingerprint := origins.of_command(argv)):
        raise ValueError("--recover needs a SECRET_KEY, to recognise a copy of this command line.")
    return f"cron-{fingerprint}-{os.urandom(8).hex()}"


class Recovery(Starter):
    """One host's copy of a cron line. As a `Starter`, it only notes that it was picked."""

    def __init__(
        self, spec: JobSpec, trigger: Trigger, call: Callable[[Trigger], Skipped | None]
    ) -> None:
        self.jobs = {}
        message = Message(route=OwedRun.Route.COMMAND, may_try_another_node=False)
        self._spec, self._trigger, self._call = spec, replace(trigger, message=message), call
        self._line = trigger.task_id.rpartition("-")[0] + "-"
        self._outages = Outages(spec.name)
        self._picked_for: OwedRun | None = None
        self._tick_start, self._tick_end = 0, math.inf
        if spec.once_per:
            tick = spec.once_per.tick_at(trigger.fired_at, timezone.get_default_timezone())
            self._tick_start, self._tick_end = to_micros(tick.start), to_micros(tick.end)

    def run(self) -> Skipped | None:
        """Run the job, or see another copy's run to its end. Return None if this copy ran."""
        signals.run_started.connect(self._replace_earlier_runs)
        try:
            skipped = self._call_job(self._trigger)
            if skipped is None or not self._patiently(self._may_run):
                return skipped
            return self._follow(self._patiently(self._rows_to_follow), skipped)
        finally:
            signals.run_started.disconnect(self._replace_earlier_runs)

    def can_start(self, row: OwedRun, controls: Controls) -> bool:
        return matches_node(conf.node(), controls.nodes)

    def start(self, row: OwedRun) -> None:
        self._picked_for = row

    def _call_job(self, trigger: Trigger) -> Skipped | None:
        """Call the job. No queue holds its message, so a requeue is a call after a pause."""
        is_takeover = trigger is not self._trigger
        while True:
            try:
                return self._call(trigger)
            except NotRun as not_run:
                decision, claim = not_run.decision, not_run.unused_claim
            # Only this process knows that a start which it could not take back is not a crash.
            if decision.outcome is not Outcome.REQUEUE or (is_takeover and not claim):
                return Skipped(decision.reason, decision.warns)
            if decision.warns and not is_takeover:  # an outage, which ends any cron line
                raise LockUnavailable(decision.reason)
            if (message := trigger.message) and claim:
                message = replace(message, unused_claims=(*message.unused_claims, claim))
                trigger = replace(trigger, message=message)
            time.sleep(_CALL_AGAIN_AFTER)

    def _may_run(self) -> bool:
        facts = Facts(self._spec, self._trigger, conf.node(), controls=ledger.controls(self._spec))
        return decide(facts).outcome is Outcome.RUN

    def _rows_to_follow(self) -> list[OwedRun]:
        """The rows of the copies that have the lock or the tick, or had them until they crashed."""
        while True:
            status = backend_status(self._spec.name, self._spec.lock_options.backend)
            if status.error:
                raise LockUnavailable(status.error)
            holders = {lock.holder.task_id for lock in status.locks if not lock.holder.is_dead}
            copies = {task_id for task_id in holders if task_id.startswith(self._line)}
            rows = self._rows(Q(fired_at__gte=self._tick_start) | Q(task_id__in=copies))
            # A copy takes the lock a moment before it writes its row.
            if copies <= {row.task_id for row in rows}:
                return rows
            time.sleep(watch.INTERVAL)

    def _follow(self, rows: list[OwedRun], skipped: Skipped) -> Skipped | None:
        crash_watch = watch.CrashWatch(only=self._spec)
        sweep = Sweep(self, crash_watch)

        def look() -> list[OwedRun]:
            """Sweep once, and return the rows that are still worth waiting for."""
            wanted = Q(pk__in=[row.pk for row in rows])
            # Otherwise each tick of a long run would leave one more process on each host.
            if to_micros(ledger.now()) >= self._tick_end:
                wanted &= Q(fired_at__gte=self._tick_start)
            if left := self._rows(wanted):
                crash_watch.look()
            for row in left:
                if not self._picked_for:
                    sweep.run_once(only=row.pk)
            return left

        while rows := rows and self._patiently(look):
            row, self._picked_for = self._picked_for, None
            if row:
                trigger = replace(owed.trigger_of(row), origin=self._trigger.origin)
                if (result := self._call_job(trigger)) is None:
                    return None
                skipped = result
            time.sleep(watch.INTERVAL)
        return skipped

    def _replace_earlier_runs(self, run: Run, **kwargs: Any) -> None:
        """As a new run starts, give up this line's crashed runs that nobody took over."""
        if run.task_id != self._trigger.task_id:
            return
        earlier = Q(fired_at__lt=self._tick_start) if self._spec.once_per else Q()
        with suppress(LockUnavailable):  # the line's next run tries again
            rows = self._rows(earlier & ~Q(task_id=run.task_id))
            if (lease := current_lease()) and lease.lost:  # a row may be the next holder's
                return
            for row in rows:
                # After a forced release that we have yet to notice, the other run may be later.
                theirs = ledger.runs_of_task(row.task_id)
                is_later = any(each.series and each.pk > run.pk for each in theirs)
                if not is_later and owed.compare_and_delete(row):
                    message = "An unfinished run of %s is not recovered, since a later one started."
                    logger.warning(message, printable(row.job))

    def _rows(self, condition: Q) -> list[OwedRun]:
        """This command line's rows that meet the condition."""
        ours = Q(job=self._spec.name, route=OwedRun.Route.COMMAND, task_id__startswith=self._line)
        return owed.rows(lambda rows: list(rows.filter(ours, condition).order_by("fired_at")))

    def _patiently(self, step: Callable[[], T]) -> T:
        while True:
            try:
                return step()
            except LockUnavailable as error:
                self._outages.pause_after(error)
