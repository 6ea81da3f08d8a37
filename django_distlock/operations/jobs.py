"""How jobs and beat entries are doing, in a fixed number of queries."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from statistics import median

from django.db.models import Max, OuterRef, Q, QuerySet, Subquery
from django.db.models.functions import Coalesce
from django.utils import timezone

from django_distlock import conf
from django_distlock.db import orm
from django_distlock.jobs import ledger
from django_distlock.jobs.spec import BACKFILL, BY_HAND
from django_distlock.jobs.ticks import from_micros, parse_once_per, to_micros
from django_distlock.models import BeatEntry, Job, Run
from django_distlock.operations import overdue
from django_distlock.operations.declared import Declaration, declarations
from django_distlock.operations.locks import show_crashes
from django_distlock.utils.batches import batches
from django_distlock.utils.clock import micros
from django_distlock.utils.text import suggestion

RECENT = 20  # how many runs a summary holds


@dataclass
class JobSummary:
    """How one job is doing, as the admin and `distlock status` show it."""

    job: Job
    last_success: datetime | None  # when it ended
    declared: Declaration = field(default_factory=Declaration)
    calls: overdue.Calls = field(default_factory=overdue.Calls)
    recent: list[Run] = field(default_factory=list)  # oldest first, without skips
    next_run: datetime | None = None  # when its schedule is next due, unless it is paused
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


def known_jobs(declared: Mapping[str, Declaration]) -> list[Job]:
    """Every job, by name. One that is declared but was never called is an unsaved `Job`."""
    found = {job.name: job for job in all_jobs()}
    for name, each in declared.items():
        if name not in found and (each.code is None or each.code.spec.audit):
            found[name] = Job(name=name)
    return [found[name] for name in sorted(found)]


def store_declared_jobs(declared: Mapping[str, Declaration]) -> None:
    """Give each declared job a row, for the admin to list, search and link to."""
    new = [job for job in known_jobs(declared) if job.pk is None]
    all_jobs().bulk_create(new, ignore_conflicts=True)


def match_name(typed: str, names: Collection[str]) -> str | None:
    """The name that an operator means, ignoring case and edge spaces."""
    alike = [name for name in names if name.strip().lower() == typed.strip().lower()]
    return typed if typed in names else alike[0] if len(alike) == 1 else None


def find_job(typed: str) -> Job:
    """The job that an operator typed, which may be unsaved. Raises LookupError."""
    known = {job.name: job for job in known_jobs(declarations())}
    if name := match_name(typed, known):
        return known[name]
    hint = suggestion(typed[:255], known)
    raise LookupError(f"No job named {typed[:255]!r} is declared or has been called. {hint}")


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


def all_summaries() -> list[JobSummary]:
    """A summary of every job that is declared or has been called."""
    declared = declarations()
    return summaries(known_jobs(declared), declared)


def summaries(jobs: Sequence[Job], declared: Mapping[str, Declaration]) -> list[JobSummary]:
    """A summary of each of these jobs."""
    now, zone = ledger.now(), timezone.get_default_timezone()
    stored = [job for job in jobs if job.pk]
    read = {
        each.job.name: each for batch in batches(stored, 200) for each in _read_summaries(batch)
    }
    found = [read.get(job.name) or JobSummary(job, None) for job in jobs]
    show_crashes(run for summary in found for run in summary.recent)
    for summary in found:
        job, calls, expected = summary.job, summary.calls, None
        summary.declared = declared.get(job.name, Declaration())
        if job.paused:
            continue
        if schedule := summary.declared.schedule:
            summary.next_run = schedule.tick_at(now, zone).end
        if schedule and summary.declared.entry:
            expected = overdue.of_schedule(schedule, summary.declared.entry, calls, zone)
        elif job.once_per:  # which is cleared when a schedule is retired
            expected = overdue.of_once_per(parse_once_per(job.once_per), calls, zone)
        summary.overdue_since = expected.at if expected and expected.is_overdue(now) else None
    return found


def _read_summaries(jobs: Sequence[Job]) -> list[JobSummary]:
    ran = all_runs().exclude(status=Run.Status.SKIPPED)
    calls = all_runs().filter(job=OuterRef("name"), finished_at__isnull=False)
    calls = calls.annotate(tick_or_start=Coalesce("tick", "started_at")).order_by("-finished_at")
    ends = calls.exclude(status=Run.Status.SKIPPED)
    is_regular, is_no_backfill = ~Q(task_id__startswith=BY_HAND), ~Q(task_id__startswith=BACKFILL)
    times = (
        all_jobs()
        .filter(pk__in=[job.pk for job in jobs])
        .values_list(
            "name",
            Subquery(ends.filter(status=Run.Status.SUCCEEDED).values("finished_at")[:1]),
            Subquery(ends.values("finished_at")[RECENT - 1 : RECENT]),
            # In the order of the fields of `Calls`.
            Subquery(calls.filter(is_regular).values("status")[:1]),
            Subquery(calls.filter(is_regular).reverse().values("tick_or_start")[:1]),
            Subquery(calls.filter(is_regular).reverse().values("finished_at")[:1]),
            Subquery(ends.filter(is_regular).values("started_at")[:1]),
            Subquery(ends.filter(is_no_backfill).values("started_at")[:1]),
            Subquery(ends.filter(is_no_backfill).values("tick_or_start")[:1]),
        )
    )
    found = {job.name: JobSummary(job, None) for job in jobs}
    recent = Q(pk__in=[])
    for name, last_success, since, last_status, *stored in times:
        found[name].last_success = last_success
        instants = (each and orm.loaded(each) for each in stored)
        found[name].calls = overdue.Calls(last_status == Run.Status.SKIPPED, *instants)
        recent |= Q(job=name, finished_at__gte=since) if since else Q(job=name)
    unfinished = ran.filter(job__in=found, finished_at=None)
    runs = [*ran.filter(recent, finished_at__isnull=False).defer("error"), *unfinished]
    for run in sorted(runs, key=lambda run: (run.started_at, run.pk)):
        if summary := found.get(run.job):  # MySQL's comparison ignored case
            summary.recent = [*summary.recent[1 - RECENT :], run]
            summary.calls.add(run)
    return list(found.values())


def overdue_beat_entries() -> list[tuple[str, datetime]]:
    """The name of each entry that no beat has sent in time, and when it was due."""
    # A job's own schedule is reported as that job.
    rows = BeatEntry.objects.using(conf.ledger_database()).filter(schedule=None)
    # Beats update `seen_at` for each entry in their schedule. If an entry's is well behind the
    # newest, it has been removed from the schedule.
    current = (rows.aggregate(at=Max("seen_at"))["at"] or 0) - micros(1.5 * BeatEntry.HEARTBEAT)
    late = to_micros(ledger.now() - overdue.MIN_GRACE)
    unsent = rows.filter(Q(next_due__lt=late) | Q(pending_since__lt=late), seen_at__gte=current)
    return [
        (row.name, from_micros(row.tick if row.pending_since else row.next_due or 0))
        for row in unsent.order_by("name")
    ]
