"""One call of a job: admit, lock, claim the tick, run, record, release."""

import logging
import os
import sys
import weakref
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import datetime, timedelta
from enum import Enum, auto
from functools import partial
from typing import TypeVar

from django.db import connections, transaction
from django.utils import timezone

from django_distlock import conf, signals
from django_distlock.backends import memory
from django_distlock.backends.holder import this_process
from django_distlock.db import orm, testcases
from django_distlock.db.failures import BadValue
from django_distlock.errors import LockBusy, LockError, LockUnavailable
from django_distlock.jobs import calls, crashes, ledger, run_rows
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
from django_distlock.jobs.record import Record
from django_distlock.jobs.spec import JobSpec, Trigger
from django_distlock.locks import transactions
from django_distlock.locks.acquisition import LockOptions, Paused, aacquire, acquire, holder_of
from django_distlock.locks.lease import Lease, durable_atomic, held_lock
from django_distlock.locks.row_lock import guarded_transaction
from django_distlock.models import Run
from django_distlock.utils.aio import in_thread, is_under_async_to_sync
from django_distlock.utils.text import describe, digest, printable

logger = logging.getLogger("django_distlock")

T = TypeVar("T")

_ROW_LOCK_WAIT = 60
_LATE_TICK_WAIT = 10  # the ticks of a fallback's pause all arrive at its end, and take turns
_REFUSALS = (NotRun, LockBusy, LockUnavailable)
_LATER = (Outcome.REQUEUE, Outcome.POSTPONE)


class State(Enum):
    WAITING = auto()  # for the controls, the lock and the tick
    STARTING = auto()  # the ledger may show a start, but the body has not begun
    RUNNING = auto()  # the body has begun, so the tick is used
    ENDING = auto()  # its status is chosen, and is being stored
    ENDED = auto()


class JobRun:
    """One call of a job. `decide` says whether the call goes on, and a `Record` stores it.

    `run` and `arun` list the steps. The other methods follow in the order in which they are used.
    """

    def __init__(
        self, spec: JobSpec, key: str, trigger: Trigger, lease: Lease | None = None
    ) -> None:
        """`lease` is one that the caller has acquired for this call, which then releases it."""
        self._in_memory, ticks = bool(memory.blocks), spec.once_per
        self._declared = spec
        if self._in_memory:
            spec = spec.unrecorded()
        elif trigger.is_by_hand:  # the operator needs a record, and the sweep does too
            spec = replace(spec, audit=True)
        self.spec, self.key, self.trigger = spec, key, trigger
        self.state = State.WAITING
        self._facts = Facts(spec, trigger, conf.node(), has_ledger=spec.audit)
        self._record = Record(self._facts, key)
        self.row = self._record.row
        if self._in_memory and ticks:  # so that the job can read `current_run().tick`
            tick = ticks.tick_at(trigger.fired_at, timezone.get_default_timezone())
            self.row.tick = orm.stored(tick.start)
        self._lease = lease
        holder = spec.lock_options.holder or this_process(trigger.task_id)
        self._lock_options = spec.lock_options._replace(
            holder=holder._replace(origin=trigger.origin),
            wait_after_pause=_LATE_TICK_WAIT if spec.once_per else 0,
            raise_if_paused=bool(trigger.message),  # a requeue frees the worker for other tasks
        )
        self._tick_claim: str | None = None
        self._keep_until: datetime | None = None
        self._began = False  # whether the body was called
        self._committed = False  # whether an atomic job's transaction is known to have committed
        self._rolled_back = False  # whether its body returned, but had asked for a rollback
        self._is_requeued = False  # whether a start is withdrawn, to be tried again
        self._waits_for_others = False  # whether later calls skip because this one runs next

    @property
    def is_recovery(self) -> bool:
        """Whether the call stands in for a run of its attempt that has died."""
        return bool(self.spec.recover and self._facts.starts)

    def run(self, body: Callable[[], T]) -> T | Skipped:
        """Call `body` under the lock, unless the call is skipped.

        Raises:
            NotRun: The trigger's message must be requeued, postponed or dropped.
            LockError: The lock was busy and `on_busy` says to raise, was unavailable, or was lost.
        """
        try:
            try:
                self._admit()
                lease = self._lease or self._lock()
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
            try:
                self._end(sys.exc_info()[1])  # in case a signal has interrupted it above
            finally:
                if self._lease:
                    self._lease.release()

    async def arun(self, body: Callable[[], Awaitable[T]]) -> T | Skipped:
        """Like `run`, with each blocking step on a thread."""
        # Those threads cannot see a transaction of the caller's, which the release must wait for.
        self._record.may_release = not is_under_async_to_sync()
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
            with self._record.using_ledger(required=facts.needs_ledger):
                facts.controls = ledger.controls(spec)
                self._record.read_earlier_runs()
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
        if spec.on_busy != "raise" and spec.lock_options.wait == 0 and not self.trigger.is_by_hand:
            # Most triggers of a used tick end here, so they never keep the next tick from the lock.
            other = run_rows.find_tick(self._tick_claim)
            if other and not self._is_own_task(other.task_id):
                facts.tick_taken_by, facts.rival_origin = str(other), other.origin
                self._raise_unless_run()

    # Lock. If this JobRun is collected without a release, the renewer releases its leases.

    def _lock(self) -> Lease:
        wanted, options, block = self.spec.lock_for(self.key), self._lock_options, weakref.ref(self)
        try:
            self._lease = acquire(wanted, options, block)
            return self._lease
        except LockBusy as busy:
            with self._coalescing(busy) as next_lock:
                next_lease = acquire(*next_lock, block)
        try:
            self._lease = acquire(wanted, options._replace(wait=None), block)
            return self._lease
        finally:
            next_lease.release()

    async def _alock(self) -> Lease:
        wanted, options, block = self.spec.lock_for(self.key), self._lock_options, weakref.ref(self)
        try:
            self._lease = await aacquire(wanted, options, block)
            return self._lease
        except LockBusy as busy:
            with self._coalescing(busy) as next_lock:
                next_lease = await aacquire(*next_lock, block)
        try:
            self._lease = await aacquire(wanted, options._replace(wait=None), block)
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
            with self._record.using_ledger(required=facts.needs_ledger):
                # While we waited, earlier runs may have ended, and the controls may have changed.
                looks_back = facts.same_attempt or self.spec.min_interval or facts.may_be_owed
                marks_first = looks_back or not self.spec.is_one_lock
                if marks_first:
                    self._record.mark_earlier_holders_crashed(lease)
                if looks_back:
                    self._record.read_earlier_runs()
                facts.controls = ledger.controls(self.spec)
                self._claim_tick(None if marks_first else lease)
        if self.state is State.WAITING:  # there is no ledger: audit=False, or it has failed
            self._raise_unless_run()
            row.status, row.started_at = Run.Status.RUNNING, self._record.now()
            self.state = State.STARTING
        elif not testcases.current_test(conf.ledger_database()):
            crashes.report_loss_early(row, lease, partial(_is_unfinished, weakref.ref(self)))
        self._record.log_ledger_error()
        calls.localise_tick(row, self._declared)
        signals.run_started.send_robust(Run, run=row)

    def _claim_tick(self, lease: Lease | None = None) -> None:
        """Insert the row as running. Unique indexes let one run have a tick, and one an attempt.

        Given the `lease`, the same request finds what earlier holders have left unfinished.
        """
        row, facts, now = self.row, self._facts, ledger.now()
        if facts.first_run:
            row.tick, self._tick_claim = facts.first_run.tick, None
            if self.spec.recover and facts.starts and row.tick and not self.trigger.is_by_hand:
                later = ledger.has_later_tick(self._record.job_key_hash, facts.first_run)
                facts.later_tick_started = later
        if interval := self.spec.min_interval:
            self._keep_until = max(self._keep_until or now, now + interval)
            if not facts.first_run and (last := ledger.last_start(self._record.job_key_hash)):
                facts.last_start, facts.rival_origin = last
                facts.last_start_age = now - orm.loaded(last[0])
        self._raise_unless_run()
        self.state = State.STARTING
        if other := self._record.store_start(now, self._tick_claim, self._keep_until, lease):
            self.state = State.WAITING
            same_attempt = other.attempt == row.attempt
            if same_attempt or self._is_own_task(other.task_id):
                self._record.read_earlier_runs()  # our own task got there while we waited
            if not (same_attempt or facts.first_run):
                facts.tick_taken_by, facts.rival_origin = str(other), other.origin
                self._raise_unless_run()
                self._tick_claim = None  # only a run by hand gets here, and it needs no tick
            self._claim_tick()

    # Run

    @contextmanager
    def _guard(self, lease: Lease) -> Iterator[None]:
        """Wrap the body. Raise LockLost unless it had the lock from start to end."""
        facts = self._facts
        with ExitStack() as stack:
            try:
                lease.check()
                if self.spec.atomic:
                    using = conf.ledger_database()
                    stack.enter_context(durable_atomic(lease, using, _ROW_LOCK_WAIT))
                    if self.spec.limit and self.trigger.message:
                        # A copy of this message may hold another permit, and so another row lock.
                        task = f"distlock:task:{self._record.message_hash}"
                        stack.enter_context(guarded_transaction(task, using, _ROW_LOCK_WAIT))
                    # A test may count the hooks, or have no database.
                    if not (testcases.current_test(using) or self._in_memory):
                        transaction.on_commit(self._note_commit, using)
                    self._check_earlier_commits()
            except LockError as error:
                facts.lock, facts.lock_error = LockAnswer.LOST, str(error)
                if (decision := decide(facts)).raises:
                    raise
                raise self._not_run(decision) from None
            self.state, self._began = State.RUNNING, True
            stack.callback(calls.running.reset, calls.running.set(self.row))
            yield
            if self.spec.atomic and not self._in_memory:
                self._rolled_back = not self._record.store_success_in_transaction(lease)
            elif lease.lost and not (held := held_lock(lease)).is_inherited:
                raise held.error()

    def _check_earlier_commits(self) -> None:
        """Look under the row lock, since an attempt that seemed crashed may only have been slow.

        Every retry count matters: a worker can die between sending a retry and acknowledging.
        """
        if self.trigger.message and self._facts.has_ledger:
            self._facts.committed_run = ledger.succeeded_run(
                self.row.task_id, self._record.message_hash
            )
            self._raise_unless_run()

    def _note_commit(self) -> None:
        self._committed = True

    # Record

    def _end(self, error: BaseException | None) -> None:
        """Record how a call ended. If a signal interrupts this, call it again to finish."""
        if self.state is State.ENDED or self.row.pid != os.getpid():  # a fork records nothing
            return
        if self.state is State.WAITING:
            return self._end_before_start(error)
        if is_first_try := self.state is not State.ENDING:
            self._choose_status(error)
        assert self._lease
        if self._began:
            stored = self._record.store_end(self._lease, patient=is_first_try)
        else:
            stored = self._record.withdraw_start(
                self._lease, requeued=self._is_requeued, patient=is_first_try
            )
        self.state = State.ENDED
        self._report_end(stored)

    def _choose_status(self, error: BaseException | None) -> None:
        row, began, lost = self.row, self._began, bool(self._lease and self._lease.lost)
        status = final_status(self._facts, error, began=began, committed=self._committed, lost=lost)
        row.status = Run.Status.FAILED if self._rolled_back else Run.Status(status)
        row.finished_at = row.started_at  # in case a signal comes before the ledger's time does
        self._is_requeued = isinstance(error, NotRun) and error.decision.outcome is Outcome.REQUEUE
        self.state = State.ENDING
        if row.status == Run.Status.SKIPPED:
            row.reason = str(error)
        elif error is not None and row.status != Run.Status.SUCCEEDED:
            self._record.describe(error)
            if began and self.spec.atomic and isinstance(error, SystemExit):
                row.reason += " (its transaction was rolled back)"
        row.finished_at = self._record.now()

    def _report_end(self, stored: bool) -> None:
        row = self.row
        self._record.log_ledger_error()
        if self.spec.audit and not stored:
            logger.warning("Not in the ledger: %s (key %r). %s", row, row.key, row.reason)
        elif not self._began and row.status != Run.Status.SKIPPED:
            self._log_failure_to_start()
        elif stored and row.status == Run.Status.CRASHED:
            crashes.report_crash(row)
        if stored and row.status == Run.Status.SUCCEEDED:
            for callers in transactions.open_transactions():
                note_rollback = partial(self._record.note_rollback, callers.alias)
                transactions.after_rollback(callers, note_rollback)
        signals.run_finished.send_robust(Run, run=row)

    def _end_before_start(self, error: BaseException | None) -> None:
        """Record an error that came before the start, such as a bad key or a time limit."""
        self.state = State.ENDED
        # An exit or a cancellation was asked for, so it is news only if others relied on us.
        if error is None or not (isinstance(error, Exception) or self._waits_for_others):
            return
        if self._lease:
            self._lease.release()
        self._record.describe(error)
        if self._waits_for_others:
            self.row.reason += (
                " (it was to run next, so the calls that it stood for did not run either)"
            )
        self._record.store_failure_to_start()
        self._record.log_ledger_error()
        self._log_failure_to_start()

    def _end_unstarted(self, refusal: Exception) -> Skipped:
        """Record a call that does not run, and return or raise what its caller must see."""
        row, record, state, self.state = self.row, self._record, self.state, State.ENDED
        decision = refusal.decision if isinstance(refusal, NotRun) else self._decide_after(refusal)
        if self._lease and state is State.STARTING:  # the ledger failed as we stored the start
            row.status, row.reason = Run.Status.FAILED, describe(refusal)
            row.finished_at = row.started_at
            record.withdraw_start(self._lease, requeued=decision.outcome is Outcome.REQUEUE)
        if self._lease:
            self._lease.release()
        while decision.outcome not in _LATER and not record.store_skip(decision, refusal):
            decision = check_duplicate(self._facts) or decision
        record.update_owed_row(decision)
        if decision.outcome in _LATER:
            raise self._not_run(decision) from None
        # A log handler can block, so log only once the lock is free and the row is stored.
        record.log_ledger_error()
        if row.status == Run.Status.FAILED:
            self._log_failure_to_start()
        else:
            level = logging.WARNING if decision.warns else logging.INFO
            line = "Skipped %s (key %r): %s"
            logger.log(level, line, printable(row.job), row.key, printable(row.reason))
            calls.localise_tick(row, self._declared)
            signals.run_skipped.send_robust(Run, run=row)
        if decision.outcome is Outcome.DROP:
            raise self._not_run(decision) from None
        if decision.raises:
            if isinstance(refusal, LockBusy):
                refusal.args = (decision.reason,)  # which may add what to do
            raise refusal
        return Skipped(decision.reason, decision.warns)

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

    def _log_failure_to_start(self) -> None:
        logger.warning("%s (key %r) did not run: %s", self.spec.name, self.key, self.row.reason)


def _is_unfinished(job_run: "weakref.ref[JobRun]") -> bool:
    """The reference is weak, since the renewer releases the lock of a `JobRun` that has gone."""
    found = job_run()
    return found is not None and found.state in (State.STARTING, State.RUNNING)
