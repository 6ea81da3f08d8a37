"""Keeping `Failure` true. Each function is safe to repeat, and may raise LockUnavailable.

A failure is noted before its run's end is stored, and cleared after a success is. So a death in
between can only leave an alarm too many.
"""

from datetime import datetime

from django.db import connections
from django.db.models import Q

from django_distlock.db import orm
from django_distlock.jobs.ticks import to_micros
from django_distlock.models import Failure, Run
from django_distlock.runs import ledger
from django_distlock.utils.text import digest

FAILURES = (Run.Status.FAILED, Run.Status.CRASHED, Run.Status.LOST)


def id_of(run: Run) -> str:
    """It goes by the key. In a job with no `key`, each stored schedule is other work."""
    return digest(run.series, run.schedule if run.key == run.job else "")


def note(run: Run, since: datetime | None = None) -> None:
    """Note a run that failed or was dropped, unless one that started `since` has succeeded."""
    if not (run.pk and run.finished_at and (run.status in FAILURES or run.dropped)):
        return
    later = Q(series=run.series, started_at__gte=since or run.started_at)
    later &= Q(schedule=run.schedule) if run.key == run.job else Q()
    row = Failure(id_of(run), run.job, run.pk, to_micros(orm.loaded(run.finished_at)))

    def store(using: str) -> None:
        if not Run.objects.using(using).filter(later, status=Run.Status.SUCCEEDED).exists():
            unique = None if connections[using].vendor == "mysql" else ["id"]
            Failure.objects.using(using).bulk_create(
                [row], update_conflicts=True, update_fields=["run_id", "at"], unique_fields=unique
            )

    ledger.query(store)


def clear(run: Run) -> None:
    """For a run that has succeeded."""
    assert run.finished_at
    earlier = Q(at__lte=to_micros(orm.loaded(run.finished_at))) | Q(run_id=run.pk)
    ledger.query(lambda using: Failure.objects.using(using).filter(earlier, pk=id_of(run)).delete())
