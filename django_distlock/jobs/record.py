"""One call's row in the ledger, with its log lines and signals."""

import logging
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime

from django.db import connections

from django_distlock import conf, signals
from django_distlock.db import orm
from django_distlock.db.sql import blocks_other_connections
from django_distlock.errors import LockUnavailable
from django_distlock.jobs import ledger, run_rows
from django_distlock.jobs.attempts import Attempts
from django_distlock.jobs.spec import JobSpec, Trigger
from django_distlock.jobs.ticks import UTC
from django_distlock.locks import transactions
from django_distlock.locks.lease import Lease
from django_distlock.models import Run
from django_distlock.utils.text import describe, digest, printable, scrub

logger = logging.getLogger("django_distlock")

_LONGEST_ERROR = 20_000


class Record:
    def __init__(self, spec: JobSpec, key: str, trigger: Trigger) -> None:
        self._spec, self._trigger = spec, trigger
        self.run = Run(
            job=spec.name,
            key=key,
            node=conf.node(),
            pid=os.getpid(),
            task_id=trigger.task_id[:255],
            retries=trigger.retries,
            backend=spec.terms.backend,
            claim=os.urandom(16).hex(),
        )
        self.attempts = Attempts(spec.name, key, trigger)
        self.recording = spec.audit  # until the ledger fails us
        self._committing = False

    @contextmanager
    def ledger(self, *, essential: bool) -> Iterator[None]:
        """Stop recording at the first failure, rather than sit through a timeout at each step."""
        try:
            yield
        except LockUnavailable as error:
            self.recording = False
            if essential:
                raise
            logger.warning("The ledger misses a run of %s: %s", self._spec.name, error)

    def read_attempts(self) -> None:
        run, trigger = self.run, self._trigger
        if trigger.delivery or trigger.retries:
            runs = ledger.runs(lambda rows: list(rows.filter(task_id=run.task_id).order_by("pk")))
            self.attempts = Attempts(run.job, run.key, trigger, runs)

    def note_crashes(self, lease: Lease) -> None:
        run = self.run
        run.running_under = digest(run.backend, run.key)
        unfinished = ledger.run(run_rows.unfinished, run.running_under)
        # If we still hold the lock after that reading, those are our predecessors' rows.
        if (crashed := [pk for pk, claim in unfinished if claim != run.claim]) and not lease.lost:
            try:
                ledger.mark_crashed(crashed)
            except LockUnavailable as error:  # a frozen one's transaction may lock its row
                logger.warning("Cannot mark the last run of %r as crashed: %s", run.key, error)

    def add(self, *, locked: bool) -> run_rows.Rival | None:
        """Store the run as its message's next attempt, or return the one that has its tick."""
        while True:
            self.run.attempt = self.attempts.next_id(locked=locked)
            rival = ledger.run(run_rows.add, self.run)
            if rival is None or rival.attempt != self.run.attempt:
                return rival
            self.read_attempts()

    def succeed_with_commit(self) -> None:
        recording = self.recording  # this write does not depend on the private connection
        self.run.status, self.run.finished_at = Run.Status.SUCCEEDED, self.now()
        if recording:
            own = connections[conf.ledger_database()]
            self._committing = bool(run_rows.end_in_transaction(own, self.run))

    def end(self, status: str, error: BaseException | None) -> None:
        run = self.run
        run.status, run.finished_at = status, self.now()
        if status == Run.Status.SKIPPED:
            run.reason = str(error)
        elif error is not None and status != Run.Status.SUCCEEDED:
            run.reason = describe(error)[:1000]
            run.error = scrub("".join(traceback.format_exception(error)))[-_LONGEST_ERROR:]
        if self.recording and not (self._committing and error is None):
            self._store_end()
            own = connections[conf.ledger_database()]
            if own.in_atomic_block and blocks_other_connections(own):
                # On SQLite that went into the caller's transaction, which may yet roll back.
                transactions.after(transactions.open_transactions(), self._store_end)
        if self._spec.audit and not (self.recording or self._committing):
            logger.warning("Not in the ledger: %s (key %r). %s", run, run.key, run.reason)
        signals.run_finished.send_robust(Run, run=run)

    def end_unstarted(self, status: str, reason: str, *, duplicate: bool = False) -> None:
        run = self.run
        run.status, run.reason = status, reason
        run.started_at = run.finished_at = self.now()
        run.token = run.tick_claim = run.series = run.running_under = run.keep_until = None
        if duplicate:
            self.attempts = Attempts(run.job, run.key, Trigger(self._trigger.fired_at))
        if self.recording:
            with self.ledger(essential=False):
                self.add(locked=False)
        if status == Run.Status.SKIPPED:
            logger.info("Skipped %s (key %r): %s", run.job, run.key, printable(reason))
            signals.run_skipped.send_robust(Run, run=run)
        else:
            logger.warning("%s (key %r) did not run: %s", run.job, run.key, reason)

    def now(self) -> datetime:
        if self.recording:
            with self.ledger(essential=False):
                return orm.stored(ledger.now())
        return orm.stored(datetime.now(UTC))

    def _store_end(self) -> None:
        run = self.run
        with self.ledger(essential=False):
            if not ledger.run(run_rows.end, run) and self._committing:
                run.status, run.reason, run.error = Run.Status.SUCCEEDED, "", ""
