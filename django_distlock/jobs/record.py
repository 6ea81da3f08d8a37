"""One call's rows in the ledger: its `Run`, and its `OwedRun` if it has one.

`JobRun` decides what happened, and when. This stores it, and copes with a ledger that fails.
"""

import logging
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import partial

from django.db import DatabaseError, connections, transaction

from django_distlock import conf, signals
from django_distlock.db import compat, orm, testcases
from django_distlock.db.failures import NotApplied, is_in_failed_transaction
from django_distlock.db.sql import blocks_other_connections, execute
from django_distlock.errors import LockUnavailable
from django_distlock.jobs import crashes, ledger, origins, owed, run_rows
from django_distlock.jobs.decisions import Decision, Facts, Outcome
from django_distlock.jobs.ticks import UTC
from django_distlock.locks import transactions
from django_distlock.locks.lease import Lease, finish_release, held_lock
from django_distlock.locks.semaphore import lock_of_permit
from django_distlock.models import Run
from django_distlock.utils.text import describe, digest, scrub

logger = logging.getLogger("django_distlock")

_MAX_TRACEBACK_LENGTH = 20_000


class Record:
    """Reads what the ledger knows about a call into `facts`, and writes the call's `row`."""

    def __init__(self, facts: Facts, key: str) -> None:
        self._facts = facts
        self._spec, self._trigger = spec, trigger = facts.spec, facts.trigger
        self.row = Run(
            job=spec.name,
            key=key,
            node=facts.node,
            pid=os.getpid(),
            task_id=trigger.task_id[:255],
            retries=trigger.retries,
            backend=spec.lock_options.backend,
            claim=os.urandom(16).hex(),
        )
        self.job_key_hash = digest(spec.name, key)  # stored as `Run.series`
        # A message shares this with its copies and retries. Any other call has one to itself.
        unique = (
            digest(spec.name, key, trigger.task_id, trigger.message.replacements)
            if trigger.message
            else os.urandom(16).hex()
        )
        origin = origins.for_attempt(trigger.origin)
        self.message_hash = origin + unique[:32] if origin else unique  # `attempt` must hold it
        self._attempt_prefix = f"{self.message_hash}.{trigger.retries}:"
        # With `limit` or `keys`, the key names no lock: a run that shares it may well be alive.
        self._running_under = digest(self.row.backend, key) if spec.is_one_lock else ""
        self._owed_id = ""
        if trigger.message and facts.may_be_owed:
            attempt = self.row.task_id, trigger.retries, trigger.message.replacements
            self._owed_id = owed.row_id(spec.name, *attempt)
        self.may_release = True  # whether storing the end may also release the lock
        self._may_have_row = False  # whether an INSERT of the start succeeded, or had no answer
        self._success_in_transaction = False  # whether the job's own transaction records it
        self._ledger_error = ""  # a failure of the ledger that is still to be logged

    @contextmanager
    def using_ledger(self, *, required: bool) -> Iterator[None]:
        """Give up on the ledger at its first failure, rather than wait for a timeout each step."""
        try:
            yield
        except LockUnavailable as error:
            self._facts.has_ledger = False
            if required:
                raise
            self._ledger_error = str(error)

    def log_ledger_error(self) -> None:
        """Not for a requeue, which is no run, and whose warnings have a bounded rate."""
        if error := self._ledger_error:
            self._ledger_error = ""
            logger.warning("The ledger misses a run of %s: %s", self._spec.name, error)

    def now(self) -> datetime:
        """The time to store: the ledger's, or else this node's."""
        if self._facts.has_ledger:
            with suppress(LockUnavailable):
                return orm.stored(ledger.now())
        return orm.stored(datetime.now(UTC))

    def describe(self, error: BaseException) -> None:
        """Put the error into the row, without storing it."""
        row = self.row
        row.reason = f"{origins.for_reason(self._trigger.origin)} {describe(error)[:1000]}".lstrip()
        row.error = scrub("".join(traceback.format_exception(error)))[-_MAX_TRACEBACK_LENGTH:]

    # The start

    def read_earlier_runs(self) -> None:
        facts = self._facts
        if self._owed_id:  # first, since a run that has ended removes this row
            facts.owed = owed.find(self._owed_id)
        if self._trigger.message or self._trigger.retries:
            runs = ledger.runs_of_task(self.row.task_id)
            same = [run for run in runs if str(run.attempt).startswith(self._attempt_prefix)]
            facts.first_run = next((run for run in runs if run.series == self.job_key_hash), None)
            facts.same_attempt = same[-1] if same else None
            facts.starts = sum(run.series is not None for run in same)

    def mark_earlier_holders_crashed(self, lease: Lease) -> None:
        if self._running_under:
            self._mark_crashed(run_rows.unfinished_runs(self._running_under, self.row.claim), lease)
        else:
            self._mark_crashed(self._unfinished(lease), lease)

    def _mark_crashed(self, unfinished: list[int], lease: Lease) -> None:
        # If we still hold the lock after reading them, they are the runs of earlier holders.
        if unfinished and not lease.lost:
            try:
                crashes.record_crashes(unfinished, "Its lock passed on before it recorded an end.")
            except LockUnavailable as error:  # a frozen holder's transaction may lock its row
                logger.warning("Cannot mark the last run of %r as crashed: %s", self.row.key, error)

    def _unfinished(self, lease: Lease) -> list[int]:
        """The ids of other claims' runs of this job that had our keys, or our permit."""
        same_key = {"series": self.job_key_hash, "running_under": "", "status": "running"}
        runs = ledger.runs(lambda rows: list(rows.filter(**same_key).values_list("pk", "claim")))
        others = {pk: claim for pk, claim in runs if claim != self.row.claim}
        if not self._spec.limit:
            return list(others)
        ours, copy = held_lock(lease).claim, self._facts.same_attempt

        def has_lost_its_permit(claim: str) -> bool:
            name = lock_of_permit(self.row.key, claim)
            if name != ours.name and copy and claim == copy.claim:  # this message waits for it
                return all(lock.claim_id != claim for lock in ours.backend.inspect(name))
            return name == ours.name

        return [pk for pk, claim in others.items() if has_lost_its_permit(claim)]

    def store_start(
        self,
        now: datetime,
        tick_claim: str | None,
        keep_until: datetime | None,
        lease: Lease | None = None,
    ) -> run_rows.ConflictingRun | None:
        """Insert the row as running, or return the run that has its tick or its attempt.

        Given the `lease`, it also does what `mark_earlier_holders_crashed` does.
        """
        row = self.row
        row.running_under = self._running_under
        row.status, row.started_at = Run.Status.RUNNING, orm.stored(now)
        row.series, row.tick_claim = self.job_key_hash, tick_claim
        row.keep_until = keep_until and orm.stored(keep_until)
        row.attempt, row.reason = self._next_attempt(), origins.for_reason(self._trigger.origin)
        if self._owed_id and self._spec.recover:
            budget, earlier = self._spec.recover, self._facts.starts
            owed.cover(self._owed_id, row, self._attempt_prefix, self._trigger, budget, earlier)
        # Already, since an INSERT may succeed though a signal interrupts it or its reply is lost.
        self._may_have_row = True
        unfinished: list[int] = []
        try:
            other = run_rows.insert_run(row, unfinished if lease else None)
        except NotApplied:
            self._may_have_row = False
            raise
        self._may_have_row = other is None
        if lease and other:
            self.mark_earlier_holders_crashed(lease)
        elif lease:
            self._mark_crashed(unfinished, lease)
        return other

    def _next_attempt(self) -> str:
        """The value for `Run.attempt`: "<message hash>.<retries>:<earlier deliveries>".

        Copies of a message compute the same value, and only one of them can store it.
        """
        earlier = self._facts.same_attempt
        number = int(str(earlier.attempt).partition(":")[2]) + 1 if earlier else 0
        return f"{self._attempt_prefix}{number}"

    def withdraw_start(self, lease: Lease, *, requeued: bool, patient: bool = True) -> bool:
        """Give back the tick of a start whose body never began. Return whether that is stored.

        A start that a recovery has followed stays, as `lost`. The recovery has no claim to the tick
        of its own, and the sweep has counted both starts.
        """
        row, is_replaced = self.row, self._is_replaced(lease, patient)
        if is_replaced is None:
            return False
        if is_replaced:
            row.status = Run.Status.LOST
            return self.store_end(lease, patient=patient)
        row.tick_claim = row.series = row.keep_until = None
        if self._may_have_row and requeued:
            # If the row stays, the message's `unused_claims` still lets it run.
            with self.using_ledger(required=False):
                run_rows.keep_trying(partial(run_rows.delete_run, row), lease, patient=patient)
                return True
            return False
        return self.store_end(lease, patient=patient)

    def _is_replaced(self, lease: Lease, patient: bool) -> bool | None:
        """Whether a later run of this attempt has started. None if the ledger cannot tell."""
        if not (self._may_have_row and self._owed_id and self._spec.recover):
            return False
        with self.using_ledger(required=False):
            starts = run_rows.keep_trying(partial(owed.starts_of, self.row), lease, patient=patient)
            return any(run.claim == self.row.claim for run in starts[:-1])
        return None

    # The end of a run that started

    def store_success_in_transaction(self, lease: Lease) -> bool:
        """Raise if the transaction cannot commit, since Django would roll it back in silence.

        With audit=False, return False instead: such a job may use set_rollback() for a dry run.
        """
        connection = connections[conf.ledger_database()]
        cannot_commit = transaction.TransactionManagementError(
            f"{self._spec.name} returned, but its transaction is rolled back. It called "
            "set_rollback(), or caught a database error without an inner atomic() block."
        )
        if compat.needs_rollback(connection):
            if self._spec.audit:
                raise cannot_commit
            logger.warning("%s", cannot_commit)
            self.describe(cannot_commit)
            return False
        self.row.status, self.row.finished_at = Run.Status.SUCCEEDED, self.now()
        try:
            if self._facts.has_ledger:
                self._success_in_transaction = run_rows.end_run_in_transaction(self.row)
            elif connection.vendor == "postgresql":
                execute(connection, "SELECT 1")  # its COMMIT would hide an earlier error
        except DatabaseError as error:
            if is_in_failed_transaction(error):
                raise cannot_commit from error
            if lease.lost:  # storing that loss has changed the row
                raise held_lock(lease).error() from error
            raise
        return True

    def store_end(self, lease: Lease, *, patient: bool = True) -> bool:
        """Store the end, before the lock's release or with it. Return whether the ledger has it.

        If `patient`, it keeps trying through an outage.
        """
        if not self._may_have_row:
            return False
        if self._success_in_transaction and self.row.status == Run.Status.SUCCEEDED:
            with suppress(LockUnavailable):  # the sweep sees the success, and removes the row
                self._settle()
            return True
        is_routine = patient and self.row.status == Run.Status.SUCCEEDED and not self._owed_id
        # A receiver of `run_finished` is called while the lock is still held.
        if is_routine and self.may_release and not signals.run_finished.has_listeners(Run):
            self.row.running_under = None
            if run_rows.end_with_release(self.row, lease):
                return True
        stored = self._store_end_alone(lease, patient)
        finish_release(lease)
        return stored

    def _store_end_alone(self, lease: Lease, patient: bool) -> bool:
        own, write = connections[conf.ledger_database()], partial(self._write_end, lease)
        in_callers_transaction = compat.in_atomic_block(own) and blocks_other_connections(own)
        if in_callers_transaction:  # as happens on SQLite, and it may yet roll back
            transactions.after(transactions.open_transactions(), partial(self._write_again, lease))
        with self.using_ledger(required=False):
            # Waiting cannot mend the caller's transaction.
            patient = patient and not (in_callers_transaction or testcases.current_test(own.alias))
            run_rows.keep_trying(write, lease, patient=patient)
            return True
        return False

    def _write_again(self, lease: Lease) -> None:
        with self.using_ledger(required=False):
            self._write_end(lease)
        self.log_ledger_error()

    def _write_end(self, lease: Lease) -> None:
        row = self.row
        row.running_under = None
        rolled_back = self._spec.atomic and row.status == Run.Status.LOST
        is_recoverable = row.status == Run.Status.CRASHED or (
            rolled_back and not held_lock(lease).reached_max_hold
        )
        has_failed = row.status == Run.Status.FAILED
        if row.series and not (has_failed or (is_recoverable and self._spec.recover)):
            self._settle()  # first, since the sweep recovers each lost run that still has its row
        if not run_rows.end_run(row) and self._success_in_transaction:
            # The transaction has committed, so the error came too late to count.
            row.status, row.error = Run.Status.SUCCEEDED, ""
            row.reason = origins.for_reason(self._trigger.origin)
        if row.series and has_failed:
            # Last, since a failure that is not stored shows as a crash, and a crash is recovered.
            with suppress(LockUnavailable):  # the sweep sees the failure, and removes the row
                self._settle()

    def note_rollback(self, alias: str) -> None:
        """The status stays, since the job's work may have been outside that database."""
        row = self.row
        note = f"Its caller then rolled back database {alias!r}, with anything that it wrote there."
        row.reason = f"{row.reason} {note}".lstrip()
        with self.using_ledger(required=False):
            run_rows.update_reason(row)
        self.log_ledger_error()
        logger.warning("%s (key %r) returned. %s", row.job, row.key, note)

    # A call that never started

    def store_skip(self, decision: Decision, refusal: Exception) -> bool:
        """Insert the row. Return False if a copy of the message has just stored this attempt."""
        row = self.row
        row.status, row.reason = Run.Status.SKIPPED, decision.reason
        row.error = decision.reason if decision.warns else ""  # `status` looks for these
        if decision.raises and isinstance(refusal, LockUnavailable):
            row.status, row.reason = Run.Status.FAILED, describe(refusal)
        self._prepare_unstarted_row()
        if self._facts.has_ledger:
            is_duplicate = decision.outcome is Outcome.DROP
            row.attempt = run_rows.unmatched_attempt() if is_duplicate else self._next_attempt()
            with self.using_ledger(required=False):
                if run_rows.insert_run(row):
                    self.read_earlier_runs()
                    return False
        elif self._spec.audit and decision.outcome is Outcome.DROP:
            self._ledger_error = self._ledger_error or str(refusal)  # no caller sees that error
        return True

    def store_failure_to_start(self) -> None:
        """Insert the row as failed, for an error such as a bad key or a time limit."""
        row = self.row
        row.status, row.attempt = Run.Status.FAILED, run_rows.unmatched_attempt()
        try:
            self._prepare_unstarted_row()
            if self._facts.has_ledger:
                ledger.controls(self._spec)  # which creates the job's row
                run_rows.insert_run(row)
                if self._owed_id and not self._facts.starts:
                    owed.settle(self._owed_id, 0)
        except Exception as failure:  # it must not replace the real cause
            self._ledger_error = describe(failure)

    def update_owed_row(self, decision: Decision) -> None:
        """Tell the sweep what became of a call that did not run."""
        facts, outcome = self._facts, decision.outcome
        if not (self._owed_id and facts.has_ledger):
            return
        original_was_skipped = facts.same_attempt and facts.same_attempt.series is None
        with self.using_ledger(required=False):
            if outcome is Outcome.POSTPONE and facts.owed:
                owed.postpone(facts.owed, self.row.key, decision.reason)
            elif outcome is Outcome.SKIP or (outcome is Outcome.DROP and original_was_skipped):
                self._settle()

    def _prepare_unstarted_row(self) -> None:
        row = self.row
        row.token = row.tick_claim = row.series = row.running_under = row.keep_until = None
        row.started_at = row.finished_at = orm.stored(datetime.now(UTC))
        if self._facts.has_ledger:
            with self.using_ledger(required=False):
                row.started_at = row.finished_at = orm.stored(ledger.now())

    def _settle(self) -> None:
        """Remove the call's `OwedRun` row, if it has one."""
        if self._owed_id and (self._facts.owed or self._spec.recover):
            succeeded = self.row.status == Run.Status.SUCCEEDED
            owed.settle(self._owed_id, None if succeeded else self._facts.starts)
