"""How jobs and beat entries are doing, in a fixed number of queries."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from statistics import median

from django.db.models import Max, OuterRef, Q, QuerySet, Subquery
from django.utils import timezone

from django_distlock import conf
from django_distlock.db import orm
from django_distlock.jobs import ledger
from django_distlock.jobs.ticks import from_micros, parse_once_per, to_micros
from django_distlock.models import BeatEntry, Job, Run
from django_distlock.operations.locks import show_crashes
from django_distlock.utils.batches import batches
from django_distlock.utils.clock import micros
from django_distlock.utils.text import suggestion

RECENT = 20  # how many runs a summary holds
_MIN_GRACE, _MAX_GRACE = timedelta(minutes=1), timedelta(hours=1)


@dataclass
class JobSummary:
    """How one job is doing, as the admin and `distlock status` show it."""

    job: Job
    last_success: datetime | None  # when it ended
    first_call: datetime | None = None
    recent: list[Run] = field(default_factory=list)  # oldest first, without skips
    overdue_since: datetime | None = None

    @property
    def last(self) -> Run | None:
        return self.recent[-1] if self.recent else None

    @property
    def typical_duration(self) -> float | None:
        """The median of the recent successes, in seconds."""
        successes = [run for run in self.recent if run.status == Run.Status.SUCCEEDED]
        return median(duration(run) or 0 for run in successes) if successes else None


def all_jobs() -> QuerySet[Job]:
    return Job.objects.using(conf.ledger_database()).order_by("name")


def all_runs() -> QuerySet[Run]:
    return Run.objects.using(conf.ledger_database())


def find_job(typed: str) -> Job:
    """The job that an operator typed, ignoring case and edge spaces. Raises LookupError."""
    known = {job.name: job for job in all_jobs()}
    alike = [name for name in known if name.strip().lower() == typed.strip().lower()]
    if typed in known or len(alike) == 1:
        return known[typed if typed in known else alike[0]]
    raise LookupError(f"No job named {typed[:255]!r} has been called. {suggestion(typed, known)}")


def duration(run: Run) -> float | None:
    """A run's seconds. None for a crash, whose `finished_at` is only when it was noticed."""
    if run.finished_at is None or run.status in (Run.Status.SKIPPED, Run.Status.CRASHED):
        return None
    return max((orm.loaded(run.finished_at) - orm.loaded(run.started_at)).total_seconds(), 0)


def history(job: Job | None, limit: int) -> list[Run]:
    """The latest runs and skips, newest first."""
    rows = all_runs().filter(job=job.name) if job else all_runs()
    runs = list(rows.order_by("-started_at", "-pk")[:limit])
    show_crashes(runs)
    return runs


def summaries(jobs: Sequence[Job]) -> list[JobSummary]:
    """A summary of each job, with `overdue_since` set if its `once_per` run is late."""
    now, found = (
        ledger.now(),
        [each for batch in batches(jobs, 200) for each in _read_summaries(batch)],
    )
    show_crashes(run for summary in found for run in summary.recent)
    for summary in found:
        since = summary.last.started_at if summary.last else summary.first_call
        if since and summary.job.once_per and not summary.job.paused:
            expected, grace = _next_start(summary.job, orm.loaded(since))
            summary.overdue_since = expected if now > expected + grace else None
    return found


def _read_summaries(jobs: Sequence[Job]) -> list[JobSummary]:
    ran = all_runs().exclude(status=Run.Status.SKIPPED)
    calls = all_runs().filter(job=OuterRef("name"), finished_at__isnull=False)
    ends = calls.exclude(status=Run.Status.SKIPPED).order_by("-finished_at")
    times = (
        all_jobs()
        .filter(pk__in=[job.pk for job in jobs])
        .values_list(
            "name",
            Subquery(ends.filter(status=Run.Status.SUCCEEDED).values("finished_at")[:1]),
            Subquery(ends.values("finished_at")[RECENT - 1 : RECENT]),
            Subquery(calls.order_by("finished_at").values("finished_at")[:1]),
        )
    )
    found = {job.name: JobSummary(job, None) for job in jobs}
    recent = Q(pk__in=[])
    for name, last_success, since, first_call in times:
        found[name].last_success, found[name].first_call = last_success, first_call
        recent |= Q(job=name, finished_at__gte=since) if since else Q(job=name)
    unfinished = ran.filter(job__in=found, finished_at=None)
    runs = [*ran.filter(recent, finished_at__isnull=False).defer("error"), *unfinished]
    for run in sorted(runs, key=lambda run: (run.started_at, run.pk)):
        if summary := found.get(run.job):  # MySQL's comparison ignored case
            summary.recent = [*summary.recent[1 - RECENT :], run]
    return list(found.values())


def _next_start(job: Job, started: datetime) -> tuple[datetime, timedelta]:
    """When the job should next start, and the grace before it counts as overdue.

    A daily job that last started at 03:00 is expected at 03:00, and is overdue at 04:00. The grace
    is a tenth of the tick, from a minute to an hour.
    """
    once_per, zone = parse_once_per(job.once_per), timezone.get_default_timezone()
    tick = once_per.tick_at(started, zone)
    following = once_per.tick_at(tick.end, zone)
    expected = min(following.start + (started - tick.start), following.end)
    return expected, min(max((following.end - following.start) / 10, _MIN_GRACE), _MAX_GRACE)


def overdue_beat_entries() -> list[tuple[str, datetime]]:
    """The name of each entry that no beat has sent in time, and when it was due."""
    rows = BeatEntry.objects.using(conf.ledger_database())
    # Beats update `seen_at` for each entry in their schedule. If an entry's is well behind the
    # newest, it has been removed from the schedule.
    current = (rows.aggregate(at=Max("seen_at"))["at"] or 0) - micros(1.5 * BeatEntry.HEARTBEAT)
    late = to_micros(ledger.now() - _MIN_GRACE)
    overdue = rows.filter(Q(next_due__lt=late) | Q(pending_since__lt=late), seen_at__gte=current)
    return [
        (row.name, from_micros(row.tick if row.pending_since else row.next_due or 0))
        for row in overdue.order_by("name")
    ]
