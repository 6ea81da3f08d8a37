"""Which run was started again as which."""

from collections.abc import Collection
from itertools import pairwise

from django.db.models import Q

from django_distlock.models import Run
from django_distlock.operations.reading import read


def restarts(runs: Collection[Run]) -> list[tuple[Run, Run]]:
    """Pairs of a run and the run that took its place, for the calls of `runs`, in one query.

    Each has `raised`, which tells a retry from a handover at a checkpoint.
    """
    ids = {run.call_id for run in runs if run.number}
    starts = Run.objects.filter(call_id__in=ids, number__isnull=False).defer("error", "output")
    starts = starts.annotate(raised=~Q(error=""))
    ordered = read(starts.order_by("call_id", "number")) if ids else ()
    return [(one, later) for one, later in pairwise(ordered) if one.call_id == later.call_id]
