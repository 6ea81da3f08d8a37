"""The calls that must still start, and which run was started again as which."""

from collections import defaultdict
from collections.abc import Collection
from itertools import pairwise

from django_distlock.models import OwedRun, Run
from django_distlock.operations.jobs import JobSummary
from django_distlock.operations.locks import is_presumed_crash
from django_distlock.operations.reading import read


def waiting_calls(summary: JobSummary, limit: int) -> list[OwedRun]:
    """The job's oldest calls that have yet to start. A row whose run is under way is left out."""
    under_way = [run.task_id for run in summary.unfinished if not is_presumed_crash(run)]
    rows = OwedRun.objects.filter(job=summary.job.name).exclude(task_id__in=under_way)
    return read(rows.defer("message").order_by("fired_at")[:limit])


def recoveries(runs: Collection[Run]) -> list[tuple[Run, Run]]:
    """Pairs of a run that crashed or was lost, and the run that took its place, in one query.

    It has every pair that one of `runs` is in, and may have others of the same tasks.
    """
    task_ids = {run.task_id for run in runs if run.task_id and run.series}
    started = Run.objects.filter(task_id__in=task_ids, series__isnull=False).defer("error")
    attempts = defaultdict(list)
    for run in read(started.order_by("pk")) if task_ids else ():
        attempts[str(run.attempt).rpartition(":")[0]].append(run)
    return [
        (earlier, later)
        for prefix, same_attempt in attempts.items()
        for earlier, later in pairwise(same_attempt)
        if prefix and earlier.status in (Run.Status.CRASHED, Run.Status.LOST)
    ]
