"""One call of a job: admit, lock, claim the tick, run, record, release."""

import logging
import os
import traceback
import weakref
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime, timedelta
from enum import Enum, auto
from functools import partial
from typing import TypeVar

from django.db import DatabaseError, connections, transaction
from django.utils import timezone

from django_distlock import conf, signals
from django_distlock.backends.holder import this_process
from django_distlock.db import compat, orm, testcases
from django_distlock.db.failures import BadValue, NotApplied, is_in_failed_transaction
from django_distlock.db.sql import blocks_other_connections, execute
from django_distlock.errors import LockBusy, LockError, LockUnavailable
from django_distlock.jobs import ledger, origins
from django_distlock.jobs.decisions import (
    Decision,
    Facts,
    LockAnswer,
    NotRun,
    Outcome,
    Skipped,
    check_duplicate,
    decide,
    final_status,
)
from django_distlock.jobs.spec import JobSpec, Trigger
from django_distlock.jobs.ticks import UTC
from django_distlock.locks import transactions
from django_distlock.locks.acquisition import LockOptions, Paused, aacquire, acquire, holder_of
from django_distlock.locks.lease import Lease, held_lock
from django_distlock.models import Run
from django_distlock.utils.aio import in_thread
from django_distlock.utils.text import describe, digest, printable, scrub

logger = logging.getLogger("django_distlock")

T = TypeVar("T")

_ROW_LOCK_WAIT = 60
_LATE_TICK_WAIT = 10  # the ticks of a fallback's pause all arrive at its end, and take turns
_MAX_TRACEBACK_LENGTH = 20_000
_REFUSALS = (NotRun, LockBusy, LockUnavailable)


class State(Enum):
    WAITING = auto()  # for the controls, the lock and the tick
    STARTING = auto()  # the ledger may show a start, but the body has not begun
    RUNNING = auto()  # the body has begun, so the tick is used
    ENDED = auto()


class JobRun:
    """One call of a job. It does the I/O, and leaves it to `decide` whether the call goes on.

    `run` and `arun` list the steps. The other methods follow in the order in which they are used.
    """

    def __init__(self, spec: JobSpec, key: str, trigger: Trigger) -> None:
        self.spec, self.key, self.trigger = spec, key, trigger
        self.state = State.WAITING
        self.row = Run(
            job=spec.name,
            key=key,
            node=conf.node(),
            pid=os.getpid(),
            task_id=trigger.task_id[:255],
            retries=trigger.retries,
            backend=spec.lock_options.backend,
            claim=os.urandom(16).hex(),
        )
        self._facts = Facts(spec, trigger, self.row.node, has_ledger=spec.audit)
        self._lease: Lease | None = None
        holder = spec.lock_options.holder or this_process(trigger.task_id)
        self._lock_options = spec.lock_options._replace(
            holder=holder._replace(origin=trigger.origin),
            wait_after_pause=_LATE_TICK_WAIT if spec.once_per else 0,
            raise_if_paused=bool(trigger.message),  # a requeue frees the worker for other tasks
        )
        self._job_key_hash = digest(spec.name, key)  # stored as `Run.series`
        # A message shares this with its copies and retries. Any other call has one to itself.
        self._message_hash = (
            digest(spec.name, key, trigger.task_id, trigger.message.replacements)
            if trigger.message
            else origins.for_attempt(trigger.origin) + os.urandom(16).hex()
        )
        self._attempt_prefix = f"{self._message_hash}.{trigger.retries}:"
        self._tick_claim: str | None = None
        self._keep_until: datetime | None = None
        self._success_in_transaction = False  # whether the job's own transaction records it
        self._committed = False  # whether that transaction is known to have committed
        self._may_have_row = False  # whether an INSERT of the start succeeded, or had no answer
        self._waits_for_others = False  # whether later calls skip because this one runs next
        self._ledger_error = ""  # a failure of the ledger that is still to be logged

    def run(self, body: Callable[[], T]) -> T | Skipped:
        """Call `body` under the lock, unless the call is skipped.

        Raises:
            NotRun: The trigger's message must be requeued or dropped.
            LockError: The lock was busy and `on_busy` says to raise, was unavailable, or was lost.
        """
        try:
            try:
                self._admit()
                lease = self._lock()
                self._start(lease)
            except _REFUSALS as refusal:
                return self._end_unstarted(refusal)
            with self._guard(lease):
                result = body()
        except BaseException as error:
            self._end(error)
            # A worker must not hear of an error that follows the commit, or it might retry.
            committed = self.row.status == Run.Status.SUCCEEDED
            if not (committed and self.trigger.message and isinstance(error, Exception)):
                raise
            logger.exception("%s raised an error after its commit, which stands.", self.spec.name)
            return result
        else:
            self._end(None)
            return result
        finally:
            if self._lease:
                self._lease.release()

    async def arun(self, body: Callable[[], Awaitable[T]]) -> T | Skipped:
        """Like `run`, with each blocking step on a thread."""
        try:
            try:
                await in_thread(self._admit, executor="admissions")
                lease = await self._alock()
                await in_thread(self._start, lease)
            except _REFUSALS as refusal:
                executor = "holders" if self._lease else "admissions"
                return await in_thread(self._end_unstarted, refusal, executor=executor)
            with self._guard(lease):
                result = await body()
        except BaseException as error:
            await in_thread(self._end, error)
            raise
        else:
            await in_thread(self._end, None)
            return result
        finally:
            if self._lease:
                await self._lease.arelease()

    # Admit

    def _admit(self) -> None:
        """Check all that can be known without the lock."""
        spec, facts = self.spec, self._facts
        if self.trigger.error:
            raise self.trigger.error
        if spec.atomic and connections[conf.ledger_database()] in transactions.open_transactions():
            raise RuntimeError(
                f"{spec.name} has atomic=True, so it cannot run in a transaction: it must commit "
                "while it holds its lock. Call it outside atomic(), or from "
                "transaction.on_commit(). Under ATOMIC_REQUESTS each view is in a transaction, "
                "unless it has @transaction.non_atomic_requests."
            )
        if spec.audit:
            facts.controls = ledger.last_known_controls(spec.name)
            with self._using_ledger(required=facts.needs_ledger):
                facts.controls = ledger.controls(spec)
                self._read_earlier_runs()
        self._raise_unless_run()
        if not spec.once_per or facts.first_run:  # a retry goes on with its first run's tick
            return
        facts.trigger_age = ledger.now() - self.trigger.fired_at
        facts.retention = timedelta(seconds=conf.retention())
        self._raise_unless_run()
        tick = spec.once_per.tick_at(self.trigger.fired_at, timezone.get_default_timezone())
        facts.tick = self.row.tick = orm.stored(tick.start)
        self._tick_claim = digest(spec.name, self.key, tick.start.isoformat())
        # A trigger from the tick's last moment is admitted for one more retention.
        self._keep_until = tick.end + facts.retention
        if spec.on_busy != "raise" and spec.lock_options.wait == 0:
            # Most triggers of a used tick end here, so they never keep the next tick from the lock.
            other = ledger.find_tick(self._tick_claim)
            if other and not self._is_own_task(other.task_id):
                facts.tick_taken_by, facts.rival_origin = str(other), other.origin
                self._raise_unless_run()

    def _read_earlier_runs(self) -> None:
        if self.trigger.message or self.trigger.retries:
            runs = ledger.runs_of_task(self.row.task_id)
            started = (run for run in runs if run.series == self._job_key_hash)
            same = (run for run in runs[::-1] if str(run.attempt).startswith(self._attempt_prefix))
            self._facts.first_run, self._facts.same_attempt = next(started, None), next(same, None)

    # Lock. If this JobRun is collected without a release, the renewer releases its leases.

    def _lock(self) -> Lease:
        options, block = self._lock_options, weakref.ref(self)
        try:
            self._lease = acquire(self.key, options, block)
            return self._lease
        except LockBusy as busy:
            with self._coalescing(busy) as next_lock:
                next_lease = acquire(*next_lock, block)
        try:
            self._lease = acquire(self.key, options._replace(wait=None), block)
            return self._lease
        finally:
            next_lease.release()

    async def _alock(self) -> Lease:
        options, block = self._lock_options, weakref.ref(self)
        try:
            self._lease = await aacquire(self.key, options, block)
            return self._lease
        except LockBusy as busy:
            with self._coalescing(busy) as next_lock:
                next_lease = await aacquire(*next_lock, block)
        try:
            self._lease = await aacquire(self.key, options._replace(wait=None), block)
            return self._lease
        finally:
            await in_thread(next_lease.release)

    @contextmanager
    def _coalescing(self, busy: LockBusy) -> Iterator[tuple[str, LockOptions]]:
        """Yield the name and options of a second lock, whose holder is the next to run.

        That holder releases it before its run starts. So a call that finds it busy can skip, and
        still be sure that a run starts after it. Raises `busy` if this call does not coalesce.
        """
        if self.spec.on_busy != "coalesce" or self._decide_after(busy).outcome is not Outcome.SKIP:
            raise busy
        name = f"distlock:next:{digest(self.key, self.spec.name, self.row.tick)}"
        options = self._lock_options._replace(
            wait=0, max_hold=None, reentrant=False, release_after_commit=False
        )
        try:
            yield name, options
        except LockBusy as taken:
            if self._decide_after(taken).outcome is Outcome.REQUEUE:  # a copy of this message waits
                raise
            reason = f"Lock {self.key!r} is held, and another call waits to run next."
            raise LockBusy(reason) from None
        self._waits_for_others = True

    # Claim the tick

    def _start(self, lease: Lease) -> None:
        """With the lock held, check again and record the start."""
        row, facts = self.row, self._facts
        facts.lock = LockAnswer.GRANTED
        row.token, row.claim = lease.token, held_lock(lease).claim.id
        if facts.has_ledger:
            with self._using_ledger(required=facts.needs_ledger):
                self._mark_crashed_runs(lease)
                # While we waited, earlier runs may have ended, and the controls may have changed.
                if facts.same_attempt or self.spec.min_interval:
                    self._read_earlier_runs()
                facts.controls = ledger.controls(self.spec)
                self._claim_tick()
        if self.state is State.WAITING:  # there is no ledger: audit=False, or it has failed
            self._raise_unless_run()
            row.status, row.started_at = Run.Status.RUNNING, self._now()
            self.state = State.STARTING
        self._log_ledger_error()
        signals.run_started.send_robust(Run, run=row)

    def _mark_crashed_runs(self, lease: Lease) -> None:
        row = self.row
        row.running_under = digest(row.backend, row.key)
        unfinished = ledger.unfinished_runs(row.running_under)
        # If we still hold the lock after that read, the other rows are those of earlier holders.
        if (crashed := [pk for pk, claim in unfinished if claim != row.claim]) and not lease.lost:
            try:
                ledger.mark_crashed(crashed)
            except LockUnavailable as error:  # a frozen holder's transaction may lock its row
                logger.warning("Cannot mark the last run of %r as crashed: %s", row.key, error)

    def _claim_tick(self) -> None:
        """Insert the row as running. Unique indexes let one run have a tick, and one an attempt."""
        row, facts, now = self.row, self._facts, ledger.now()
        if facts.first_run:
            row.tick, self._tick_claim = facts.first_run.tick, None
        if interval := self.spec.min_interval:
            self._keep_until = max(self._keep_until or now, now + interval)
            if not facts.first_run and (last := ledger.last_start(self._job_key_hash)):
                facts.last_start, facts.rival_origin = last
                facts.last_start_age = now - orm.loaded(last[0])
        self._raise_unless_run()
        row.status, row.started_at = Run.Status.RUNNING, orm.stored(now)
        row.series, row.tick_claim = self._job_key_hash, self._tick_claim
        row.keep_until = self._keep_until and orm.stored(self._keep_until)
        row.attempt, row.reason = self._next_attempt(), origins.for_reason(self.trigger.origin)
        # Already, since an INSERT may succeed though a signal interrupts it or its reply is lost.
        self.state, self._may_have_row = State.STARTING, True
        try:
            other = ledger.insert_run(row)
        except NotApplied:
            self._may_have_row = False
            raise
        if other:
            self.state, self._may_have_row = State.WAITING, False
            same_attempt = other.attempt == row.attempt
            if same_attempt or self._is_own_task(other.task_id):
                self._read_earlier_runs()  # our own task got there while we waited
            if not (same_attempt or facts.first_run):
                facts.tick_taken_by, facts.rival_origin = str(other), other.origin
                self._raise_unless_run()
            self._claim_tick()

    def _next_attempt(self) -> str:
        """The value for `Run.attempt`: "<message hash>.<retries>:<earlier deliveries>".

        Copies of a message compute the same value, and only one of them can store it.
        """
        earlier = self._facts.same_attempt
        number = int(str(earlier.attempt).partition(":")[2]) + 1 if earlier else 0
        return f"{self._attempt_prefix}{number}"

    # Run

    @contextmanager
    def _guard(self, lease: Lease) -> Iterator[None]:
        """Wrap the body. Raise LockLost unless it had the lock from start to end."""
        held, facts = held_lock(lease), self._facts
        with ExitStack() as stack:
            try:
                lease.check()
                if self.spec.atomic:
                    using = conf.ledger_database()
                    stack.enter_context(held.atomic(using, _ROW_LOCK_WAIT, durable=True))
                    if not testcases.current_test(using):  # a test may count the hooks
                        transaction.on_commit(self._note_commit, using)
                    self._check_earlier_commits()
            except LockError as error:
                facts.lock, facts.lock_error = LockAnswer.LOST, str(error)
                if (decision := decide(facts)).raises:
                    raise
                raise self._not_run(decision) from None
            self.state = State.RUNNING
            yield
            if self.spec.atomic:
                self._record_success_in_transaction()
            elif lease.lost and not held.is_inherited:
                raise held.error()

    def _check_earlier_commits(self) -> None:
        """Look under the row lock, since an attempt that seemed crashed may only have been slow.

        Every retry count matters: a worker can die between sending a retry and acknowledging.
        """
        if self.trigger.message and self._facts.has_ledger:
            self._facts.committed_run = ledger.succeeded_run(self.row.task_id, self._message_hash)
            self._raise_unless_run()

    # Record

    def _record_success_in_transaction(self) -> None:
        """Raise if the transaction cannot commit, since Django would roll it back in silence."""
        connection = connections[conf.ledger_database()]
        cannot_commit = transaction.TransactionManagementError(
            f"{self.spec.name} returned, but its transaction is rolled back. It called "
            "set_rollback(), or caught a database error without an inner atomic() block."
        )
        if compat.needs_rollback(connection):
            raise cannot_commit
        self.row.status, self.row.finished_at = Run.Status.SUCCEEDED, self._now()
        try:
            if self._facts.has_ledger:
                self._success_in_transaction = ledger.end_run_in_transaction(self.row)
            elif connection.vendor == "postgresql":
                execute(connection, "SELECT 1")  # its COMMIT would hide an earlier error
        except DatabaseError as error:
            if is_in_failed_transaction(error):
                raise cannot_commit from error
            raise

    def _note_commit(self) -> None:
        self._committed = True

    def _end(self, error: BaseException | None) -> None:
        """Record how a call ended, unless `_end_unstarted` has."""
        row, state, self.state = self.row, self.state, State.ENDED
        if state is State.ENDED or row.pid != os.getpid():  # a forked child records nothing
            return
        if state is State.WAITING:
            # An exit or a cancellation was asked for, so it is news only if others relied on us.
            if error is not None and (isinstance(error, Exception) or self._waits_for_others):
                self._record_failure_to_start(error)
            return
        began, lost = state is State.RUNNING, bool(self._lease and self._lease.lost)
        status = final_status(self._facts, error, began=began, committed=self._committed, lost=lost)
        row.status, row.finished_at = Run.Status(status), self._now()
        if row.status == Run.Status.SKIPPED:
            row.reason = str(error)
        elif error is not None and row.status != Run.Status.SUCCEEDED:
            self._describe(error)
            if began and self.spec.atomic and isinstance(error, SystemExit):
                row.reason += " (its transaction was rolled back)"
        if not began:
            requeued = isinstance(error, NotRun) and error.decision.outcome is Outcome.REQUEUE
            stored = self._withdraw_start(requeued=requeued)
        elif self._success_in_transaction and (error is None or self._committed):
            stored = True
        else:
            stored = self._may_have_row and self._store_end()
        self._log_ledger_error()
        if self.spec.audit and not stored:
            logger.warning("Not in the ledger: %s (key %r). %s", row, row.key, row.reason)
        elif not began and row.status != Run.Status.SKIPPED:
            self._log_failure_to_start()
        if stored and row.status == Run.Status.SUCCEEDED:
            for callers in transactions.open_transactions():
                transactions.after_rollback(callers, partial(self._note_rollback, callers.alias))
        signals.run_finished.send_robust(Run, run=row)

    def _note_rollback(self, alias: str) -> None:
        """The status stays, since the job's work may have been outside that database."""
        row = self.row
        note = f"Its caller then rolled back database {alias!r}, with anything that it wrote there."
        row.reason = f"{row.reason} {note}".lstrip()
        with self._using_ledger(required=False):
            ledger.update_reason(row)
        self._log_ledger_error()
        logger.warning("%s (key %r) returned. %s", row.job, row.key, note)

    def _describe(self, error: BaseException) -> None:
        row = self.row
        row.reason = f"{origins.for_reason(self.trigger.origin)} {describe(error)[:1000]}".lstrip()
        row.error = scrub("".join(traceback.format_exception(error)))[-_MAX_TRACEBACK_LENGTH:]

    def _store_end(self) -> bool:
        """Store the end before the lock is let go. Return whether the ledger has it."""
        assert self._lease
        own = connections[conf.ledger_database()]
        in_callers_transaction = compat.in_atomic_block(own) and blocks_other_connections(own)
        if in_callers_transaction:  # as happens on SQLite, and it may yet roll back
            transactions.after(transactions.open_transactions(), self._store_end_again)
        with self._using_ledger(required=False):
            if in_callers_transaction or testcases.current_test(own.alias):
                self._write_end()  # waiting cannot mend the caller's transaction
            else:
                ledger.keep_trying(self._write_end, self._lease)
            return True
        return False

    def _store_end_again(self) -> None:
        with self._using_ledger(required=False):
            self._write_end()
        self._log_ledger_error()

    def _write_end(self) -> None:
        row = self.row
        row.running_under = None
        if not ledger.end_run(row) and self._success_in_transaction:
            # The transaction has committed, so the error came too late to count.
            row.status, row.error = Run.Status.SUCCEEDED, ""
            row.reason = origins.for_reason(self.trigger.origin)

    def _withdraw_start(self, *, requeued: bool) -> bool:
        """Give back the tick of a start whose body never began. Return whether that is stored."""
        row = self.row
        row.tick_claim = row.series = row.keep_until = None
        if self._may_have_row and requeued:
            # If the row stays, the message's `unused_claims` still lets it run.
            with self._using_ledger(required=False):
                ledger.delete_run(row)
                return True
            return False
        return self._may_have_row and self._store_end()

    def _record_failure_to_start(self, error: BaseException) -> None:
        """Record an error that came before the start, such as a bad key or a time limit."""
        row = self.row
        if self._lease:
            self._lease.release()
        self._describe(error)
        if self._waits_for_others:
            row.reason += " (it was to run next, so the calls that it stood for did not run either)"
        row.status, row.attempt = Run.Status.FAILED, _unmatched_attempt()
        try:
            self._prepare_unstarted_row()
            if self._facts.has_ledger:
                ledger.controls(self.spec)  # which creates the job's row
                ledger.insert_run(row)
        except Exception as failure:  # it must not replace the real cause
            self._ledger_error = describe(failure)
        self._log_ledger_error()
        self._log_failure_to_start()

    def _end_unstarted(self, refusal: Exception) -> Skipped:
        """Record a call that does not run, and return or raise what its caller must see."""
        row, state, self.state = self.row, self.state, State.ENDED
        decision = refusal.decision if isinstance(refusal, NotRun) else self._decide_after(refusal)
        if state is State.STARTING:  # the ledger failed as we stored the start
            row.status, row.reason = Run.Status.FAILED, describe(refusal)
            row.finished_at = row.started_at
            self._withdraw_start(requeued=decision.outcome is Outcome.REQUEUE)
        if self._lease:
            self._lease.release()
        while decision.outcome is not Outcome.REQUEUE and not self._store_skip(decision, refusal):
            decision = check_duplicate(self._facts) or decision
        if decision.outcome is Outcome.REQUEUE:
            raise self._not_run(decision) from None
        # A log handler can block, so log only once the lock is free and the row is stored.
        self._log_ledger_error()
        if row.status == Run.Status.FAILED:
            self._log_failure_to_start()
        else:
            level = logging.WARNING if decision.warns else logging.INFO
            logger.log(level, "Skipped %s (key %r): %s", row.job, row.key, printable(row.reason))
            signals.run_skipped.send_robust(Run, run=row)
        if decision.outcome is Outcome.DROP:
            raise self._not_run(decision) from None
        if decision.raises:
            if isinstance(refusal, LockBusy):
                refusal.args = (decision.reason,)  # which may add what to do
            raise refusal
        return Skipped(decision.reason, decision.warns)

    def _store_skip(self, decision: Decision, refusal: Exception) -> bool:
        """Insert the row. Return False if a copy of the message has just stored this attempt."""
        row = self.row
        row.status, row.reason = Run.Status.SKIPPED, decision.reason
        if decision.raises and isinstance(refusal, LockUnavailable):
            row.status, row.reason = Run.Status.FAILED, describe(refusal)
        self._prepare_unstarted_row()
        if self._facts.has_ledger:
            is_duplicate = decision.outcome is Outcome.DROP
            row.attempt = _unmatched_attempt() if is_duplicate else self._next_attempt()
            with self._using_ledger(required=False):
                if ledger.insert_run(row):
                    self._read_earlier_runs()
                    return False
        return True

    def _prepare_unstarted_row(self) -> None:
        row = self.row
        row.token = row.tick_claim = row.series = row.running_under = row.keep_until = None
        row.started_at = row.finished_at = orm.stored(datetime.now(UTC))
        if self._facts.has_ledger:
            with self._using_ledger(required=False):
                row.started_at = row.finished_at = orm.stored(ledger.now())

    # Used by several steps

    def _raise_unless_run(self) -> None:
        """Raise NotRun unless the facts so far let the call go on."""
        if (decision := decide(self._facts)).outcome is not Outcome.RUN:
            raise self._not_run(decision)

    def _decide_after(self, error: Exception) -> Decision:
        """Add a LockBusy or LockUnavailable to the facts, and decide."""
        facts = self._facts
        if isinstance(error, LockBusy):
            holder = holder_of(error)
            own_task = holder is not None and self._is_own_task(holder.task_id)
            facts.lock = LockAnswer.HELD_BY_OWN_TASK if own_task else LockAnswer.BUSY
            if holder:
                facts.rival_origin = holder.origin
        elif isinstance(error, BadValue):
            facts.lock = LockAnswer.BAD_VALUE
        else:
            facts.lock = LockAnswer.PAUSED if isinstance(error, Paused) else LockAnswer.UNAVAILABLE
        facts.lock_error = str(error)
        if self.trigger.message:
            facts.has_fallback = bool(conf.alias_config(self.row.backend).fallback)
        return decide(facts)

    def _not_run(self, decision: Decision) -> NotRun:
        # Once an INSERT was tried, the ledger may show a start under this claim.
        return NotRun(decision, unused_claim=self.row.claim if self.row.attempt else "")

    def _is_own_task(self, task_id: str) -> bool:
        # The ledger cuts a long task id short, and a lock's holder has it whole.
        return bool(task_id) and task_id in (self.row.task_id, self.trigger.task_id)

    @contextmanager
    def _using_ledger(self, *, required: bool) -> Iterator[None]:
        """Give up on the ledger at its first failure, rather than wait for a timeout each step."""
        try:
            yield
        except LockUnavailable as error:
            self._facts.has_ledger = False
            if required:
                raise
            self._ledger_error = str(error)

    def _log_ledger_error(self) -> None:
        """Not for a requeue, which is no run, and whose warnings have a bounded rate."""
        if error := self._ledger_error:
            self._ledger_error = ""
            logger.warning("The ledger misses a run of %s: %s", self.spec.name, error)

    def _log_failure_to_start(self) -> None:
        logger.warning("%s (key %r) did not run: %s", self.spec.name, self.key, self.row.reason)

    def _now(self) -> datetime:
        """The time to store: the ledger's, or else this node's."""
        if self._facts.has_ledger:
            with suppress(LockUnavailable):
                return orm.stored(ledger.now())
        return orm.stored(datetime.now(UTC))


def _unmatched_attempt() -> str:
    """A `Run.attempt` for a row that is no attempt of its message, so that no copy finds it."""
    return f"{os.urandom(16).hex()}.0:0"
