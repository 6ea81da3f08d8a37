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
    # Without `recover`, a call that has started is never started again.
    rows = rows.exclude(budget=0, task_id__in=[run.task_id for run in summary.recent if run.series])
    return read(rows.defer("message").order_by("fired_at")[:limit])


def why_it_waits(call: OwedRun, summary: JobSummary, *, with_reason: bool) -> str:
    """What keeps a waiting call from starting. Only a try that was refused stores a reason.

    Args:
        with_reason: Whether to quote a stored reason, which may hold a key or an exception.
    """
    attempt = call.task_id, call.retries
    own = [run for run in summary.recent if run.series and (run.task_id, run.retries) == attempt]
    if len(own) > call.crashes:
        return f"Nobody has yet confirmed that its run on {own[-1].node} is dead."
    if summary.job.paused:
        return "The job is paused."
    for run in summary.unfinished:
        if run.key == call.key and run.status == Run.Status.RUNNING:
            return f"Its lock is held by {run.node} (pid {run.pid})."
    if call.reason:
        return call.reason if with_reason else "Its last try could not run."
    if call.tries:
        return "It was started or sent, but no run has begun. It may be in a queue."
    return "Nobody has started it yet."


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
