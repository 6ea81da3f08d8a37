"""Calls that must still start: a scheduled tick, a "Run now", or a run that may need recovery.

Each is an `OwedRun` row. `JobRun` writes and removes the row of its own call, and
`scheduling.sweep` starts the rows that are left. Each function may raise LockUnavailable.
"""

from collections.abc import Callable
from datetime import datetime, timedelta
from typing import TypeVar

from django.db.models import QuerySet

from django_distlock.db import orm
from django_distlock.jobs import ledger
from django_distlock.jobs.spec import Message, Trigger
from django_distlock.jobs.ticks import from_micros, to_micros
from django_distlock.models import OwedRun, Run
from django_distlock.utils.clock import micros
from django_distlock.utils.text import digest

T = TypeVar("T")

RECOVERY_LIFE = timedelta(days=1)
BY_HAND_LIFE = timedelta(hours=1)
TIME_TO_START = 5.0  # seconds for which the sweep leaves a row to a call that is starting
# Until a run's start is stored, the sweep would start a second copy. Longer would delay a recovery.
_TIME_TO_STORE_START = 2.0
_LONGEST_BACKOFF = 15


def rows(work: Callable[[QuerySet[OwedRun]], T]) -> T:
    """Call `work` with all the rows, on a private connection."""
    return ledger.query(lambda using: work(OwedRun.objects.using(using)))


def row_id(job: str, task_id: str, retries: int = 0, replacements: int = 0) -> str:
    """The id of an attempt's row. Copies of a message share it, and a retry has its own."""
    return digest(job, task_id, retries, replacements)


def find(owed_id: str) -> OwedRun | None:
    return rows(lambda found: found.defer("message").filter(pk=owed_id).first())


def of_run(run: Run) -> OwedRun | None:
    """The row that will have `run` started again if it crashes."""
    return rows(lambda found: found.defer("message").filter(attempt=_attempt_of(run)).first())


def starts_of(run: Run) -> list[Run]:
    """The runs of `run`'s attempt that started, oldest first. They share one budget."""
    runs = ledger.runs_of_task(run.task_id)
    return [each for each in runs if each.series and _attempt_of(each) == _attempt_of(run)]


def add(kind: str, job: str, key: str, task_id: str, fired_at: datetime, expires: datetime) -> None:
    """Ask for a call of a declared job, with no arguments. It is safe to repeat.

    Args:
        key: The lock that the call will need, or "" if that is not known yet.
    """
    row = OwedRun(id=row_id(job, task_id), kind=kind, route=OwedRun.Route.JOB, job=job, key=key)
    row.task_id, row.fired_at, row.expires = task_id, to_micros(fired_at), to_micros(expires)
    ledger.query(lambda using: orm.insert(using, row))


def cover(
    owed_id: str, run: Run, attempt: str, trigger: Trigger, budget: int, earlier_runs: int
) -> None:
    """Store all that is needed to start `run` again. Call it before the run's start is stored."""
    assert trigger.message
    now = ledger.now()
    values = {
        "route": trigger.message.route,
        "message": trigger.message.as_json(),
        "key": run.key,
        "attempt": attempt,
        "budget": budget,
        "crashes": earlier_runs,  # a broker may have delivered it again before any sweep did
        "not_before": to_micros(now) + micros(_TIME_TO_STORE_START),
    }
    row = OwedRun(id=owed_id, kind=OwedRun.Kind.RECOVERY, job=run.job, **values)
    row.task_id, row.retries = run.task_id, run.retries
    row.fired_at, row.expires = to_micros(trigger.fired_at), to_micros(now + RECOVERY_LIFE)
    if not rows(lambda found: found.filter(pk=owed_id).update(**values)):
        ledger.query(lambda using: orm.insert(using, row))


def postpone(row: OwedRun, key: str, reason: str) -> None:
    """Leave a call that cannot run now to the sweep, which waits longer after each try."""
    delay = min(2 ** min(row.tries - 1, 10), _LONGEST_BACKOFF)
    not_before = to_micros(ledger.now()) + micros(delay)
    rows(
        lambda found: found.filter(pk=row.pk).update(not_before=not_before, key=key, reason=reason)
    )


def settle(owed_id: str, unless_crashes_exceed: int | None = None) -> bool:
    """Remove a row, since its call is no longer owed. Return whether this call removed it.

    A run that was taken for dead, and wakes up, gives the number of runs before it. The row then
    stays, since it belongs to the run that replaces this one.
    """
    limit = {} if unless_crashes_exceed is None else {"crashes__lte": unless_crashes_exceed}
    return rows(lambda found: _delete(found.filter(pk=owed_id, **limit)))


def compare_and_set(row: OwedRun, **values: object) -> bool:
    """Store `values`, unless the row has changed since it was read."""
    changed = rows(lambda found: _unchanged(found, row).update(**values))
    if changed:
        vars(row).update(values)
    return bool(changed)


def compare_and_delete(row: OwedRun) -> bool:
    """Remove the row, unless it has changed since it was read."""
    return rows(lambda found: _delete(_unchanged(found, row)))


def message_of(row: OwedRun) -> str | None:
    """The stored message, which other queries leave out. None if the row has gone."""
    return rows(lambda found: found.filter(pk=row.pk).values_list("message", flat=True).first())


def trigger_of(row: OwedRun, unused_claims: tuple[str, ...] = ()) -> Trigger:
    """The trigger for a call that the sweep makes without a queue."""
    message = Message(route=row.route, unused_claims=unused_claims)
    return Trigger(from_micros(row.fired_at), row.task_id, row.retries, message)


def _attempt_of(run: Run) -> str:
    """`Run.attempt` without its count of deliveries."""
    return str(run.attempt).rpartition(":")[0] + ":"


def _unchanged(found: QuerySet[OwedRun], row: OwedRun) -> QuerySet[OwedRun]:
    return found.filter(pk=row.pk, not_before=row.not_before, crashes=row.crashes, tries=row.tries)


def _delete(found: QuerySet[OwedRun]) -> bool:
    # A receiver of post_delete makes Django load the rows, and it must not be shown a message.
    return bool(found.only("pk").delete()[0])
