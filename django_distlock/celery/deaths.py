"""What Celery hears of a task with `recover` whose run has died.

While the run may be started again, Celery hears nothing: errbacks would fire, and a chord would
fail for good. Once it cannot be, whoever removes its `OwedRun` row fails the task. That is the
worker or a sweep, and never both.
"""

import logging
from contextlib import suppress
from datetime import datetime
from typing import Any

from billiard.einfo import ExceptionInfo, ExceptionWithTraceback  # type: ignore[import-untyped]
from celery import signals
from celery.exceptions import WorkerLostError
from celery.utils.imports import symbol_by_name
from celery.worker.request import Request
from celery.worker.state import task_ready

from django_distlock import conf
from django_distlock.errors import LockUnavailable
from django_distlock.jobs import crashes, ledger, owed
from django_distlock.jobs.spec import JobSpec
from django_distlock.models import Run

logger = logging.getLogger("django_distlock")

_UNKNOWN = "%s[%s] is left to a scheduler or a beat, since the ledger is unavailable: %s"


class RecoveringRequest(Request):  # type: ignore[misc]
    """A message in the worker's main process, which outlives the process that runs the task."""

    distlock_spec: JobSpec
    _is_stopped_by_celery = False

    def on_failure(self, exc_info: Any, *args: Any, **kwargs: Any) -> Any:
        error = exc_info.exception
        error = error.exc if isinstance(error, ExceptionWithTraceback) else error
        died = isinstance(error, (WorkerLostError, SystemExit, KeyboardInterrupt))
        if self._is_stopped_by_celery or not (died and self._withholds_death()):
            return super().on_failure(exc_info, *args, **kwargs)
        logger.warning("The process of %s[%s] has died: %r", self.name, self.id, error)
        task_ready(self)
        return self.reject(requeue=True) if self._is_redelivered else self.acknowledge()

    def on_timeout(self, *args: Any, **kwargs: Any) -> Any:
        self._forgo_recovery()
        return super().on_timeout(*args, **kwargs)

    def terminate(self, *args: Any, **kwargs: Any) -> Any:
        self._forgo_recovery()
        return super().terminate(*args, **kwargs)

    def cancel(self, *args: Any, **kwargs: Any) -> Any:
        self._is_stopped_by_celery = True  # the worker has lost its broker, so the run is recovered
        return super().cancel(*args, **kwargs)

    def maybe_expire(self) -> Any:
        # Celery revokes the id of an expired copy, and would then discard the recovery too.
        if self.expires and datetime.now(self.expires.tzinfo) > self.expires:
            with suppress(LockUnavailable):
                if any(run.job == self.distlock_spec.name for run in self._started_runs()):
                    return None
            return super().maybe_expire()
        return None

    def revoked(self) -> Any:
        # A copy that has only expired says nothing about the run.
        if (is_revoked := super().revoked()) and not self.maybe_expire():
            self._forgo_recovery()
        return is_revoked

    @property
    def _is_redelivered(self) -> bool:
        return bool(self.task.acks_late and self.task.reject_on_worker_lost)

    @property
    def _owed_id(self) -> str:
        return owed_id(self.distlock_spec, self.request_dict)

    def _forgo_recovery(self) -> None:
        self._is_stopped_by_celery = True
        try:
            owed.settle(self._owed_id)
        except LockUnavailable as error:
            logger.warning("%s[%s] is stopped, but may be recovered: %s", self.name, self.id, error)

    def _started_runs(self) -> list[Run]:
        """The runs that copies of this message have started, oldest first."""
        retries = self.request_dict.get("retries") or 0
        return [r for r in ledger.runs_of_task(self.id[:255]) if r.series and r.retries == retries]

    def _withholds_death(self) -> bool:
        """The row cannot tell: a sweep may have had the task recovered before we saw it die."""
        ours = (self.distlock_spec.name, conf.node(), self.worker_pid)
        try:
            runs = self._started_runs()
            run = next((r for r in reversed(runs) if (r.job, r.node, r.pid) == ours), None)
            if run is None:  # it died before its start, or withdrew that start
                is_owed = owed.find(self._owed_id) is not None
                return is_owed or _was_failed_as_dead(self.task, self.id)
            starts = owed.starts_of(run)
            if run.status == Run.Status.LOST and run != starts[-1]:  # its recovery answers for it
                return True
            has_ended = run.running_under is None and run.status != Run.Status.CRASHED
            if has_ended or crashes.forced_release(run):
                return False
            if starts.index(run) < self.distlock_spec.recover:
                return True
            # Celery fails no task that it redelivers. The copy does, when it is dropped.
            return self._is_redelivered or not owed.settle(self._owed_id)
        except LockUnavailable as error:
            logger.warning(_UNKNOWN, self.name, self.id, error)
            return True


def install(task: Any, spec: JobSpec) -> None:
    """Put `RecoveringRequest` in front of the task's own Request class."""
    own = symbol_by_name(task.Request)
    if not issubclass(own, RecoveringRequest):
        task.Request = type(own.__name__, (RecoveringRequest, own), {"distlock_spec": spec})


def owed_id(spec: JobSpec, request: Any) -> str:
    """The id of the row for a message's attempt."""
    counts = (request.get(name) or 0 for name in ("retries", "replaced_task_nesting"))
    return owed.row_id(spec.name, str(request.get("id"))[:255], *counts)


def withholds_loss(task: Any, run: Run) -> bool:
    """Whether another run or a sweep answers for this run, which has lost its lock."""
    try:
        row = owed.of_run(run)  # first, since a later run that has ended removes it
        starts = owed.starts_of(run)
        if starts and starts[-1].pk != run.pk:
            return True
        if row is None:  # proves nothing, since a time limit or a forced release removes it too
            return _was_failed_as_dead(task, task.request.id)
        if len(starts) <= row.budget or not owed.settle(row.pk):
            return True
        given_up = "%s (key %r) has lost its lock, and recover=%d is used up. It is given up."
        logger.error(given_up, run.job, run.key, row.budget)
        return False
    except LockUnavailable as error:
        logger.warning(_UNKNOWN, run.job, run.task_id, error)
        return True


def _was_failed_as_dead(task: Any, task_id: str) -> bool:
    """Whether the result backend has the failure that `fail` stores."""
    with suppress(Exception):  # the result backend is down, or there is none
        return isinstance(task.backend.get_result(task_id), WorkerLostError)
    return False


def fail(task: Any, request: Any, reason: str) -> None:
    """Tell Celery of a death that was withheld, as its worker would have."""
    try:
        raise WorkerLostError(f"Its run died, and is not started again. {reason}")
    except WorkerLostError as raised:
        error, info = raised, ExceptionInfo()
    asked = vars(request).get("ignore_result")  # the message's word beats the task's
    ignored = task.ignore_result if asked is None else asked
    store = not ignored or task.store_errors_even_if_ignored
    task.backend.mark_as_failure(request.id, error, request=request, store_result=store)
    signals.task_failure.send(
        sender=task,
        task_id=request.id,
        exception=error,
        args=request.args,
        kwargs=request.kwargs,
        traceback=error.__traceback__,
        einfo=info,
    )


def fail_if_owed(task: Any, spec: JobSpec, reason: str) -> None:
    """Fail the running task, unless a sweep has."""
    try:
        if owed.settle(owed_id(spec, task.request)):
            fail(task, task.request, reason)
    except LockUnavailable as error:
        logger.warning(_UNKNOWN, task.name, task.request.id, error)
