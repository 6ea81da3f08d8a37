"""Recording a run that has died, and one that lives on without its lock.

A missing claim proves no death, since a flush of Redis removes every claim. So a run that loses
its lease says so at once, and then shows once a second that it is still alive.
"""

import json
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from django.db.models import Q

from django_distlock import conf, signals
from django_distlock.db import compat, orm
from django_distlock.errors import LockUnavailable
from django_distlock.jobs import ledger, origins, owed
from django_distlock.jobs.calls import localise_tick
from django_distlock.jobs.registry import declared_jobs
from django_distlock.locks.lease import Lease, held_lock
from django_distlock.locks.semaphore import lock_of_permit
from django_distlock.models import Event, OwedRun, Run
from django_distlock.utils.text import printable
from django_distlock.utils.threads import spawn

logger = logging.getLogger("django_distlock")

_MAY_GO_ON = "Its code may still be running."
HEARTBEAT = 1.0  # seconds between a lost run's signs of life
# A lost run is unfinished while `running_under` is set. Its `finished_at` is its last sign of life.
UNFINISHED = Q(status=Run.Status.RUNNING) | Q(status=Run.Status.LOST, running_under__isnull=False)


def record_crashes(ids: Iterable[int], reason: str) -> None:
    """Mark these runs as crashed unless they have ended, or as lost after a forced release."""
    for pk in ids:
        if run := ledger.runs(lambda rows, pk=pk: rows.filter(UNFINISHED, pk=pk).first()):  # type: ignore[misc]
            if cause := forced_release(run):
                record_given_up(run, cause)
            else:
                record_crash(run, reason)


def record_crash(run: Run, reason: str) -> bool:
    """Mark a run as crashed, and report it. Return False if its row has changed since it was read.

    So a run that has just shown a sign of life is left alone, and only one process reports a crash.
    """
    outlook = _outlook(run)  # first, so that the ledger cannot fail between the change and its log
    unchanged = Q(status=run.status, finished_at=run.finished_at) & UNFINISHED
    end = {"status": Run.Status.CRASHED, "finished_at": orm.stored(ledger.now())}
    if not _update(run, unchanged, end | {"reason": _reason(run, reason), "running_under": None}):
        return False
    compat.set_database(run, conf.ledger_database())
    _report_crash(run, outlook)
    return True


def report_crash(run: Run) -> None:
    """Report a run that has stored `crashed` itself, as a task does when its worker stops."""
    try:
        outlook = _outlook(run)
    except LockUnavailable:
        outlook = "Whether it is started again is not known, since the ledger is unavailable."
    _report_crash(run, outlook)


def lock_names(run: Run) -> set[str]:
    """The locks that a run may have held. Its row does not say whether it had `limit` or `keys`."""
    if run.running_under:
        return {run.key}
    names = {run.key, lock_of_permit(run.key, run.claim)}
    with suppress(ValueError, TypeError):
        names.update(json.loads(run.key) if run.key.startswith('["') else ())
    return names


def forced_release(run: Run) -> str:
    """The reason to store if somebody released the run's lock by force. Otherwise empty."""
    return forced_releases([run]).get(run.pk, "")


def forced_releases(runs: Sequence[Run]) -> dict[int, str]:
    """Like `forced_release`, by the id of each run that has one, in one query."""
    if not runs:
        return {}
    releases = Q(kind=Event.Kind.RELEASED, created_at__gte=min(run.started_at for run in runs))
    events = ledger.query(lambda using: list(Event.objects.using(using).filter(releases)))
    return {
        run.pk: f"Its lock was released by {event.actor}. {_MAY_GO_ON}"
        for event in events
        for run in runs
        if event.subject in lock_names(run)
        and event.created_at >= run.started_at
        and event.detail.startswith(f"from {run.node} (pid {run.pid})")
    }


def record_given_up(run: Run, reason: str) -> None:
    """Mark a run as lost for good: it reached `max_hold`, or its lock was released by force.

    Nothing waits for such a run. It is not started again, unless it was taken for dead before.
    """
    if row := owed.of_run(run):
        owed.settle(row.pk, sum(each.pk < run.pk for each in owed.starts_of(run)))
    _record_loss(run, reason, running_under=None)


def report_loss_early(run: Run, lease: Lease, is_running: Callable[[], bool]) -> None:
    """Arrange for `lost` to be stored as soon as the lease is lost, and not when the body ends."""
    running_under = run.running_under

    def on_lost(lease: Lease) -> None:
        # On a thread, so that a slow ledger does not delay the callbacks that stop the body.
        if is_running() and not held_lock(lease).is_inherited:
            with suppress(RuntimeError):  # no thread can start
                spawn("lost-run", _show_signs_of_life, run, running_under, lease, is_running)

    lease.on_lost(on_lost)


def _show_signs_of_life(
    run: Run, running_under: str | None, lease: Lease, is_running: Callable[[], bool]
) -> None:
    held = held_lock(lease)
    while is_running() and not held.is_inherited:
        with suppress(LockUnavailable):  # the run's end says so, if the ledger stays down
            if held.reached_max_hold:
                return record_given_up(run, f"{held.error()} {_MAY_GO_ON}")
            if cause := forced_release(run):
                return record_given_up(run, cause)
            _record_loss(run, f"{held.error()} Its code had not stopped.", running_under)
        time.sleep(HEARTBEAT)


def _record_loss(run: Run, reason: str, running_under: str | None) -> None:
    # Not `run` itself, which its own thread may be changing as it ends.
    row = Run(pk=run.pk)
    reason = _reason(run, reason)
    values = {"status": Run.Status.LOST, "reason": reason, "running_under": running_under}
    # Another process may have taken this run for dead. A run's own end always has an `error`.
    not_ended = UNFINISHED | Q(status=Run.Status.CRASHED, error="")
    _update(row, not_ended, values | {"finished_at": orm.stored(ledger.now())})


def _reason(run: Run, text: str) -> str:
    """`text`, after the note of the run's origin that its present reason may begin with."""
    return f"{origins.for_reason(origins.of_run(run.attempt, run.reason))} {text}".lstrip()


def _update(run: Run, condition: Q, values: dict[str, Any]) -> bool:
    changed = ledger.runs(lambda rows: rows.filter(condition, pk=run.pk).update(**values))
    if changed:
        vars(run).update(values)
    return bool(changed)


def _outlook(run: Run) -> str:
    """Whether anybody will start a crashed run again."""
    row, job = owed.of_run(run), declared_jobs().get(run.job)
    budget = row.budget if row else job.spec.recover if job else 0
    starts = len(owed.starts_of(run)) if budget and run.task_id else 0
    if starts > budget:
        return f"It has used up recover={budget}, so it is not started again."
    if not row and budget:
        return (
            f"We will not start it again, although the job has recover={budget}. It was revoked, "
            "reached a Celery time limit, or was a direct call, which nobody can repeat."
        )
    if not row:  # the job may have `recover` in code that this process has not imported
        return (
            "We will not start it again. recover= is for a Celery task, a scheduled job or a cron "
            "line, unless it is revoked or reaches a time limit: nobody can repeat any other call."
        )
    who = "a scheduler or a beat"
    if row.route == OwedRun.Route.COMMAND:
        who = "another host's copy of the cron line, if one is waiting"
    return f"It will be started again ({starts} of {row.budget}) by {who}."


def _report_crash(run: Run, outlook: str) -> None:
    logger.error(
        "%s (key %r) crashed on %s (pid %d). %s %s",
        *(printable(run.job), run.key, printable(run.node), run.pid),
        *(printable(run.reason), outlook),
    )
    if job := declared_jobs().get(run.job):
        localise_tick(run, job.spec)
    signals.run_crashed.send_robust(Run, run=run)
