"""The calls that must still start, and which run was started again as which."""

from collections.abc import Collection
from itertools import pairwise

from django.db.models import Q

from django_distlock.jobs.ticks import from_micros
from django_distlock.models import Call, Run
from django_distlock.operations.reading import read
from django_distlock.utils.text import local_time


def waiting_calls(job: str, limit: int) -> list[Call]:
    """The job's oldest calls that wait for a scheduler, a beat or a cron line."""
    rows = Call.objects.filter(job=job, state=Call.State.WAITING, due_at__gte=0)
    return read(rows.defer("payload", "arguments").order_by("fired_at")[:limit])


def why_it_waits(call: Call, *, is_paused: bool, with_reason: bool) -> str:
    """`with_reason` says whether to quote a stored reason, which may hold a key or an exception."""
    if is_paused:
        return "The job is paused."
    if call.awaits_retry and not call.tries:
        return (
            f"Its last run failed. The retry is due at {local_time(from_micros(call.due_at or 0))}."
        )
    if call.reason:
        return call.reason if with_reason else "Its last try could not run."
    if call.tries:
        return "It was started or sent, but no run has begun. It may be in a queue."
    return "Nobody has started it yet."


def restarts(runs: Collection[Run]) -> list[tuple[Run, Run]]:
    """Pairs of a run and the run that took its place, for the calls of `runs`, in one query.

    Each has `raised`, which tells a retry from a handover at a checkpoint.
    """
    ids = {run.call_id for run in runs if run.number}
    starts = Run.objects.filter(call_id__in=ids, number__isnull=False).defer("error", "output")
    starts = starts.annotate(raised=~Q(error=""))
    ordered = read(starts.order_by("call_id", "number")) if ids else ()
    return [(one, later) for one, later in pairwise(ordered) if one.call_id == later.call_id]
