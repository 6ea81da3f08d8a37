"""One call of a job: whether it may run, and what became of it."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from django.db import connections
from django.db.models import Q

from django_distlock import conf, signals
from django_distlock.backends.holder import this_process
from django_distlock.errors import LockBusy, LockError, LockLost, LockUnavailable
from django_distlock.jobs import ledger
from django_distlock.jobs.attempts import duplicate_of
from django_distlock.jobs.nodes import is_among
from django_distlock.jobs.outcomes import Duplicate, PutOff, Skip, Skipped, WrongNode
from django_distlock.jobs.record import Record
from django_distlock.jobs.spec import JobSpec, Trigger
from django_distlock.jobs.turn import Turn
from django_distlock.locks import transactions
from django_distlock.locks.acquisition import Paused
from django_distlock.locks.lease import Lease
from django_distlock.models import Run
from django_distlock.utils.text import describe

_ROW_LOCK_WAIT = 60
_MOST_DETOURS = 160  # about a minute
_LATE_TICK_WAIT = 10  # the ticks of a fallback's pause all arrive at its end, and take turns


class Execution:
    def __init__(self, spec: JobSpec, key: str, trigger: Trigger) -> None:
        self.spec, self.key, self.trigger = spec, key, trigger
        self.terms = spec.terms._replace(
            holder=spec.terms.holder or this_process(trigger.task_id),
            wait_after_pause=_LATE_TICK_WAIT if spec.once_per else 0,
            leaves_in_pause=bool(trigger.delivery),  # a requeue frees the worker for other tasks
        )
        self._record = Record(spec, key, trigger)
        self.run = self._record.run
        delivery = trigger.delivery
        # Writes that must land exactly once depend on the ledger too.
        exactly_once = spec.atomic and spec.audit and delivery and delivery.acks_late
        self._needs_ledger = bool(spec.needs_ledger or exactly_once)
        self._turn = Turn(spec, self._record)
        self._refusal: Skip | None = None

    def admit(self) -> None:
        """Refuse for what can be known without the lock."""
        spec, record = self.spec, self._record
        if spec.atomic and connections[conf.ledger_database()] in transactions.open_transactions():
            raise RuntimeError(f"{spec.name} has atomic=True, so it cannot run in a transaction.")
        controls = ledger.Controls()
        if spec.audit:
            controls = ledger.last_known_controls(spec.name)
            with record.ledger(essential=self._needs_ledger):
                controls = ledger.controls(spec)
                record.read_attempts()
        self._refusal = self._refusal_by(controls)
        # Only the lock's holder can tell whether an unfinished attempt has crashed.
        if self._refusal and not record.attempts.look_unfinished:
            raise self._refusal
        if spec.once_per and not record.attempts.first:
            self._turn.find_tick(self.trigger.fired_at)

    def start(self, lease: Lease) -> None:
        """With the lock held: claim the tick and record the start, or refuse."""
        run, record = self.run, self._record
        run.token, run.claim = lease.token, lease._hold.claim.id
        if record.recording:
            with record.ledger(essential=self._needs_ledger):
                record.note_crashes(lease)
                if record.attempts.earlier or self.spec.min_interval:
                    record.read_attempts()  # they may have ended while we waited
                # It may have been paused or pinned meanwhile, too.
                self._refusal = self._refusal or self._refusal_by(ledger.controls(self.spec))
                if not self._refusal:
                    self._turn.take()
        if self._refusal:
            raise self._refusal
        run.status, run.started_at = Run.Status.RUNNING, run.started_at or record.now()
        signals.run_started.send_robust(Run, run=run)

    @contextmanager
    def running(self, lease: Lease) -> Iterator[None]:
        """Around the body. Raises LockLost if the body did not have the lock throughout."""
        with ExitStack() as transaction:
            try:
                lease.check()
                if self.spec.atomic:
                    using = conf.ledger_database()
                    transaction.enter_context(lease._atomic(using, _ROW_LOCK_WAIT, durable=True))
                    self._check_earlier_commits()
            except LockError as error:
                if self.trigger.delivery:
                    raise self._put_off(error) from None
                raise
            yield
            if self.spec.atomic:
                self._record.succeed_with_commit()
            elif lease.lost and not lease._inherited:
                raise lease._error()

    def finish(self, lease: Lease | None, error: BaseException | None) -> None:
        run = self.run
        # Unless it never started, or this is a child that the body forked.
        if lease and run.started_at and run.token and run.pid == os.getpid():
            self._record.end(self._status(lease, error), error)

    def has_committed_despite(self, error: BaseException) -> bool:
        """After `finish`. Celery must not hear of such an error, or it might retry the task."""
        if not (self.trigger.delivery and isinstance(error, Exception)):
            return False
        return self.run.status == Run.Status.SUCCEEDED

    def refuse(self, refusal: Exception) -> Skipped:
        """Record that the job does not run now, and return or raise what the door must see."""
        record = self._record
        try:
            if isinstance(refusal, (Duplicate, PutOff)):
                raise refusal
            record.attempts.next_id(locked=False)
            if self.must_come_back(refusal):
                raise self._put_off(refusal) from None
            if isinstance(refusal, LockUnavailable):
                record.end_unstarted(Run.Status.FAILED, describe(refusal))
                raise refusal
            record.end_unstarted(Run.Status.SKIPPED, str(refusal))
        except Duplicate as duplicate:
            record.end_unstarted(Run.Status.SKIPPED, str(duplicate), duplicate=True)
            raise
        finally:
            self.run.token = None
        if isinstance(refusal, LockBusy) and self.spec.on_busy in ("raise", "requeue"):
            raise refusal
        return Skipped(str(refusal))

    def must_come_back(self, refusal: Exception) -> bool:
        delivery, on_busy = self.trigger.delivery, self.spec.on_busy
        if not (delivery and isinstance(refusal, LockError)):
            return False
        if isinstance(refusal, LockUnavailable) and self._needs_ledger:
            return True
        if isinstance(refusal, Paused) or self._is_own_task(refusal) or self._is_late_tick():
            return True
        started = bool(self._record.attempts.first)
        if not self._record.recording and on_busy != "raise":  # then we can only guess
            started = bool(self.trigger.retries or delivery.requeues)
        return started or on_busy == "requeue"

    def _refusal_by(self, controls: ledger.Controls) -> Skip | None:
        if controls.paused:
            return Skip("The job is paused.")
        nodes, delivery = controls.nodes or self.spec.nodes, self.trigger.delivery
        if is_among(self.run.node, nodes):
            return None
        reason = f"It runs only on {', '.join(nodes)}, and this is {self.run.node}."
        if delivery and delivery.detours < _MOST_DETOURS:
            # It must not expire if it is a copy of a message that has started.
            raise WrongNode(reason, behind_itself=bool(self._record.attempts.earlier))
        return Skip(reason)

    def _is_own_task(self, refusal: Exception) -> bool:
        return isinstance(refusal, LockBusy) and refusal._holder_task_id == self.trigger.task_id

    def _is_late_tick(self) -> bool:
        """The ticks that a fallback's pause requeued come back together, and must take turns."""
        spec, delivery = self.spec, self.trigger.delivery
        requeued_tick = spec.once_per and delivery and delivery.requeues
        return bool(requeued_tick and conf.alias_config(spec.terms.backend).fallback)

    def _put_off(self, cause: Exception) -> PutOff:
        unused = self.run.claim if self.run.attempt else ""
        # Celery would drop an expired message with no record, though it came in time.
        never_expires = self._is_own_task(cause) or isinstance(cause, Paused)
        return PutOff(str(cause), unused_claim=unused, behind_itself=never_expires)

    def _check_earlier_commits(self) -> None:
        """Under the row lock, since an attempt that looked crashed may only have been slow.

        Other retry counts matter too: a worker can die between `retry()` and its acknowledgement.
        """
        if self.trigger.delivery and self._record.recording:
            committed = Q(
                task_id=self.run.task_id,
                attempt__startswith=self._record.attempts.lineage,
                status=Run.Status.SUCCEEDED,
            )
            if run := ledger.runs(lambda rows: rows.filter(committed).first()):
                raise duplicate_of(run)

    def _status(self, lease: Lease, error: BaseException | None) -> str:
        delivery = self.trigger.delivery
        if error is None:
            return Run.Status.SUCCEEDED
        if isinstance(error, (Duplicate, PutOff)):
            return Run.Status.SKIPPED
        if delivery and (status := delivery.status_of(error)):
            return status
        if isinstance(error, SystemExit) and not error.code and not lease.lost:
            return Run.Status.SUCCEEDED
        if isinstance(error, LockLost) and lease.lost:
            return Run.Status.LOST
        return Run.Status.FAILED
