"""One call of a job: whether it may run, and the record of what became of it."""

import logging
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta

from django.db import connections
from django.db.models import Max
from django.utils import timezone

from django_distlock import conf, signals
from django_distlock.backends.holder import this_process
from django_distlock.common.text import describe, digest, scrub
from django_distlock.db import borrowing
from django_distlock.errors import LockLost, LockUnavailable
from django_distlock.jobs import ledger
from django_distlock.jobs.spec import JobSpec, Trigger
from django_distlock.jobs.ticks import UTC
from django_distlock.locks import transactions
from django_distlock.locks.lease import Lease
from django_distlock.models import Run

logger = logging.getLogger("django_distlock")

_MOST_AHEAD = timedelta(minutes=5)
_ROW_LOCK_WAIT = 60
_LONGEST_ERROR = 20_000


class Skip(Exception):
    """This call is not to run. The message says why."""


class Execution:
    def __init__(self, spec: JobSpec, key: str, trigger: Trigger) -> None:
        self.spec, self.key, self.trigger = spec, key, trigger
        self.terms = spec.terms._replace(holder=this_process(trigger.task_id))
        self.run = Run(
            job=spec.name,
            key=key,
            node=conf.node(),
            pid=os.getpid(),
            task_id=trigger.task_id[:255],
            backend=spec.terms.backend,
            attempt=os.urandom(16).hex(),
        )
        self._recording = spec.audit  # until the ledger fails us
        self._tick_claim: str | None = None
        self._keep_until: datetime | None = None
        self._committing = False

    def admit(self) -> None:
        """Raise Skip for what can be known without the lock."""
        spec = self.spec
        if spec.atomic and connections[conf.ledger_database()] in transactions.open_transactions():
            raise RuntimeError(f"{spec.name} has atomic=True, so it cannot run in a transaction.")
        if spec.audit:
            controls = ledger.last_known_controls(spec.name)
            with self._ledger(essential=spec.needs_ledger):
                controls = ledger.controls(spec.name)
            if controls.paused:
                raise Skip("The job is paused.")
        if spec.once_per:
            self._find_tick()
            if spec.on_busy != "raise" and spec.terms.wait == 0:
                # Most copies of a tick end here, and so never stand in the next tick's way.
                taken = ledger.runs(lambda rows: rows.filter(tick_claim=self._tick_claim).first())
                if taken:
                    raise self._tick_taken(taken)

    def start(self, lease: Lease) -> None:
        """With the lock held: claim the tick and record the start, or raise Skip."""
        run = self.run
        run.token, run.claim = lease.token, lease._hold.claim.id
        if self._recording:
            with self._ledger(essential=self.spec.needs_ledger):
                self._note_crashes(lease)
                self._record_start()
        run.status, run.started_at = Run.Status.RUNNING, run.started_at or self._now()
        signals.run_started.send_robust(Run, run=run)

    @contextmanager
    def running(self, lease: Lease) -> Iterator[None]:
        """Around the body. Raises LockLost if the body did not have the lock throughout."""
        if not self.spec.atomic:
            lease.check()
            yield
            if lease.lost and not lease._inherited:
                raise lease._error()
            return
        using = conf.ledger_database()
        with lease._atomic(using, _ROW_LOCK_WAIT, durable=True):
            yield
            recording = self._recording  # this write does not depend on the private connection
            self.run.status, self.run.finished_at = Run.Status.SUCCEEDED, self._now()
            if recording:
                self._committing = bool(ledger.end(Run.objects.using(using), self.run))

    def finish(self, lease: Lease | None, error: BaseException | None) -> None:
        run = self.run
        if not (lease and run.started_at and run.token) or run.pid != os.getpid():
            return  # it never started, or this is a child that the body forked
        run.status, run.finished_at = self._status(lease, error), self._now()
        if error is not None and run.status != Run.Status.SUCCEEDED:
            run.reason = describe(error)[:1000]
            run.error = scrub("".join(traceback.format_exception(error)))[-_LONGEST_ERROR:]
        if self._recording and not (self._committing and error is None):
            self._record_end()
            own = connections[conf.ledger_database()]
            if own.in_atomic_block and borrowing.blocks_other_connections(own):
                # On SQLite that went into the caller's transaction, which may yet roll back.
                transactions.after(transactions.open_transactions(), self._record_end)
        if self.spec.audit and not (self._recording or self._committing):
            logger.warning("Not in the ledger: %s (key %r). %s", run, self.key, run.reason)
        signals.run_finished.send_robust(Run, run=run)

    def skip(self, reason: str) -> None:
        logger.info("Skipped %s (key %r): %s", self.spec.name, self.key, reason)
        self._record_unstarted(Run.Status.SKIPPED, reason)
        signals.run_skipped.send_robust(Run, run=self.run)

    def fail(self, error: LockUnavailable) -> None:
        logger.warning("%s (key %r) did not run: %s", self.spec.name, self.key, error)
        self._record_unstarted(Run.Status.FAILED, describe(error))

    def _find_tick(self) -> None:
        assert self.spec.once_per
        fired_at, now = self.trigger.fired_at, ledger.now()
        retention = timedelta(seconds=conf.retention())
        when = f"It fired at {fired_at:%Y-%m-%d %H:%M:%S} UTC"
        if fired_at > now + _MOST_AHEAD:
            raise Skip(f"{when}, more than five minutes ahead of the ledger's clock.")
        if fired_at < now - retention:
            raise Skip(f"{when}, longer ago than the ledger's retention.")
        tick = self.spec.once_per.tick_at(fired_at, timezone.get_default_timezone())
        self.run.tick = ledger.stored(tick.start)
        self._tick_claim = digest(self.spec.name, self.key, tick.start.isoformat())
        # A trigger from the tick's last moment is let in for one more retention.
        self._keep_until = tick.end + retention

    def _tick_taken(self, by: Run) -> Skip:
        return Skip(f"The tick {self.run.tick} was taken by {by.node} (pid {by.pid}).")

    def _note_crashes(self, lease: Lease) -> None:
        run = self.run
        run.running_under = digest(run.backend, self.key)
        unfinished = ledger.runs(
            lambda rows: list(
                rows.filter(running_under=run.running_under).values_list("pk", "claim")
            )
        )
        # If we still hold the lock after that reading, those are our predecessors' rows.
        if (crashed := [pk for pk, claim in unfinished if claim != run.claim]) and not lease.lost:
            try:
                ledger.mark_crashed(crashed)
            except LockUnavailable as error:  # a frozen one's transaction may lock its row
                logger.warning("Cannot mark the last run of %r as crashed: %s", self.key, error)

    def _record_start(self) -> None:
        run, now = self.run, ledger.now()
        run.series = digest(run.job, self.key)
        if self.spec.min_interval:
            interval = timedelta(seconds=self.spec.min_interval)
            last = ledger.runs(
                lambda rows: rows.filter(series=run.series).aggregate(at=Max("started_at"))["at"]
            )
            if last and now < ledger.loaded(last) + interval:
                raise Skip(f"It last started at {last}, less than min_interval ({interval}) ago.")
            self._keep_until = max(self._keep_until or now, now + interval)
        run.status, run.started_at = Run.Status.RUNNING, ledger.stored(now)
        run.tick_claim = self._tick_claim
        run.keep_until = self._keep_until and ledger.stored(self._keep_until)
        if rival := ledger.add(run):
            raise self._tick_taken(rival)

    def _record_end(self) -> None:
        run = self.run
        with self._ledger(essential=False):
            if not ledger.runs(lambda rows: ledger.end(rows, run)) and self._committing:
                run.status, run.reason, run.error = Run.Status.SUCCEEDED, "", ""

    def _record_unstarted(self, status: str, reason: str) -> None:
        run = self.run
        run.status, run.reason = status, reason
        run.started_at = run.finished_at = self._now()
        run.token = run.tick_claim = run.series = run.running_under = run.keep_until = None
        if self._recording:
            with self._ledger(essential=False):
                ledger.add(run)

    def _status(self, lease: Lease, error: BaseException | None) -> str:
        if error is None or (isinstance(error, SystemExit) and not error.code and not lease.lost):
            return Run.Status.SUCCEEDED
        if isinstance(error, LockLost) and lease.lost:
            return Run.Status.LOST
        return Run.Status.FAILED

    def _now(self) -> datetime:
        if self._recording:
            with self._ledger(essential=False):
                return ledger.stored(ledger.now())
        return ledger.stored(datetime.now(UTC))

    @contextmanager
    def _ledger(self, *, essential: bool) -> Iterator[None]:
        """Stop recording at the first failure, rather than sit through a timeout at each step."""
        try:
            yield
        except LockUnavailable as error:
            self._recording = False
            if essential:
                raise
            logger.warning("The ledger misses a run of %s: %s", self.spec.name, error)
