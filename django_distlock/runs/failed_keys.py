"""Keeping `Failure` true. Each function is safe to repeat, and may raise LockUnavailable.

A failure is noted before its run's end is stored, and cleared after a success is. So a death in
between can only leave an alarm too many.
"""

from datetime import datetime

from django.db import connections
from django.db.models import Q

from django_distlock import conf
from django_distlock.db import orm
from django_distlock.db.private import private_database
from django_distlock.db.sql import execute
from django_distlock.jobs.ticks import to_micros
from django_distlock.models import Failure, Kind, Run
from django_distlock.runs import ledger
from django_distlock.runs.steps import NEVER
from django_distlock.utils.text import digest

FAILURES = (Run.Status.FAILED, Run.Status.CRASHED, Run.Status.LOST)

# These two join the statements of a run's start and end, with the parameters that `values` gives.
_ITS_OWN = f"FROM {Failure._meta.db_table} WHERE id IN (%(failure)s, %(keyless_failure)s)"
FIND = f"SELECT COUNT(*) {_ITS_OWN}"
CLEAR = f"DELETE {_ITS_OWN} AND (at <= %(succeeded_at)s OR run_id = %(run_id)s)"
CLEAR += " AND tick <= %(succeeded_tick)s"  # repeating an old tick does not do a newer one's work


def _has_own_key(run: Run) -> bool:
    return run.key not in ("", run.job)


def _id_of(run: Run) -> str:
    """It goes by the key. Without one, each stored schedule is other work."""
    return digest(run.series, "" if _has_own_key(run) else run.schedule)


def values(run: Run) -> dict[str, object]:
    """A call may fail before its key is known. A success with its arguments stands for it."""
    own, has_same_arguments = _id_of(run), run.schedule or run.kind == Kind.TICK or not run.given
    return {
        "failure": own,
        "keyless_failure": digest(digest(run.job, ""), run.schedule) if has_same_arguments else own,
        "succeeded_at": to_micros(orm.loaded(run.finished_at)) if run.finished_at else 0,
        "succeeded_tick": to_micros(orm.loaded(run.tick)) if run.tick else NEVER,
        "run_id": run.pk or 0,
    }


def note(run: Run, since: datetime | None = None) -> None:
    """Note a run that failed or was dropped, unless one that started `since` has succeeded."""
    if not (run.pk and run.finished_at and (run.status in FAILURES or run.dropped)):
        return
    later = Q(started_at__gte=since) if since else Q(started_at__gte=run.started_at, pk__gte=run.pk)
    later &= Q(series=run.series) & (Q() if _has_own_key(run) else Q(schedule=run.schedule))
    row = Failure(_id_of(run), run.job, run.pk, to_micros(orm.loaded(run.finished_at)))
    row.tick = to_micros(orm.loaded(run.tick)) if run.tick else 0
    later &= ~Q(tick__lt=run.tick) if run.tick else Q()

    def store(using: str) -> None:
        successes = Run.objects.using(using).filter(later, status=Run.Status.SUCCEEDED)
        failures = Failure.objects.using(using)
        has_newer = run.tick and failures.filter(pk=row.pk, tick__gt=row.tick).exists()
        if not (has_newer or successes.exists()):
            unique = None if connections[using].vendor == "mysql" else ["id"]
            failures.bulk_create(
                [row],
                update_conflicts=True,
                update_fields=["run_id", "at", "tick"],
                unique_fields=unique,
            )
        if successes.exists():  # it may have ended just now, and found nothing to clear
            failures.filter(pk=row.pk, run_id=run.pk).delete()

    ledger.query(store)


def clear(run: Run) -> None:
    """For a run that has succeeded."""
    private_database(conf.ledger_database()).run(lambda to: execute(to, CLEAR, values(run)))
