"""The state of everything. `distlock status`, the metrics and the admin all read it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from django.db import DatabaseError

from django_distlock.errors import LockUnavailable
from django_distlock.jobs import registry
from django_distlock.jobs.ticks import from_micros
from django_distlock.models import BeatEntry, Housekeeping, SchedulerRow
from django_distlock.operations.declared import live_schedulers
from django_distlock.operations.jobs import JobSummary, all_summaries, overdue_beat_entries
from django_distlock.operations.locks import (
    NO_LOCK,
    BackendStatus,
    backend_statuses,
    problem_of,
    warning_of,
)
from django_distlock.operations.reading import ledger_is_down, read


@dataclass
class Status:
    """What the ledger would have told is None while it is down."""

    backends: list[BackendStatus]
    backend_problems: dict[str, str] = field(default_factory=dict)  # by alias, if it has one
    backend_warnings: list[str] = field(default_factory=list)
    ledger_error: str = ""
    import_problems: list[str] = field(default_factory=list)
    schedulers: list[SchedulerRow] | None = None  # the live ones, one row for each process
    scheduler_last_seen: datetime | None = None  # also None if none is on record, or none is needed
    jobs: list[JobSummary] | None = None
    overdue_beat_entries: list[tuple[str, datetime]] | None = None

    @property
    def has_job_for_a_scheduler(self) -> bool:
        return _any_needs_a_scheduler(self.jobs or ())


def current_status(*, with_locks: bool = False, with_jobs: bool = True) -> Status:
    """Ask every server. One that is down raises nothing, and is waited for a limited time.

    Args:
        with_locks: Fill in each backend's `locks`.
        with_jobs: If False, `jobs` stays None, and the jobs' problems are left out.
    """
    status = Status(backend_statuses(None if with_locks else NO_LOCK))
    try:
        live = live_schedulers()
        entries = overdue_beat_entries()
        if with_jobs:
            status.jobs = all_summaries()
            status.import_problems = _import_problems()
        seen = _scheduler_last_seen(live, status.jobs or ())
    except (DatabaseError, LockUnavailable) as error:
        status.ledger_error = ledger_is_down(error)
    else:
        status.schedulers = list({(row.node, row.pid): row for row in live}.values())
        status.overdue_beat_entries, status.scheduler_last_seen = entries, seen
    for backend in status.backends:
        if problem := problem_of(backend, has_ledger=not status.ledger_error):
            status.backend_problems[backend.alias] = problem
        elif warning := warning_of(backend):
            status.backend_warnings.append(warning)
    return status


def _import_problems() -> list[str]:
    """The modules that a scheduler could not import, and those that this process cannot."""
    recorded = "".join(read(Housekeeping.objects.values_list("import_errors", flat=True)))
    ours = registry.broken_modules(registry.import_tasks_modules())
    return recorded.splitlines() + [
        f"Cannot import {each}" for each in ours if each not in recorded
    ]


def _scheduler_last_seen(
    live: Sequence[SchedulerRow], jobs: Iterable[JobSummary]
) -> datetime | None:
    """A scheduler that stops cleanly removes its row, but its schedules keep its last sign of life.

    A dead scheduler that left no work behind is not reported, so that it raises no alert. Nor is a
    timer, whose jobs go by what is overdue.
    """
    on_a_timer = [name for row in live if row.is_timer for name in row.jobs]
    entries = BeatEntry.objects.exclude(schedule__isnull=False, name__in=on_a_timer)
    is_alive = not all(row.is_timer for row in live)
    schedules, schedulers = (
        read(rows.order_by("-seen_at").values_list("seen_at", flat=True)[:1])
        for rows in (entries, SchedulerRow.objects.exclude(kind=SchedulerRow.Kind.ONCE))
    )
    is_needed = schedules or _any_needs_a_scheduler(jobs)
    seen = [*schedules, *schedulers]
    return from_micros(max(seen)) if seen and (is_alive or is_needed) else None


def _any_needs_a_scheduler(jobs: Iterable[JobSummary]) -> bool:
    declared = (
        job.declared for job in jobs if not any(s.is_timer for s in job.declared.schedulers)
    )
    return any(
        each.schedule or each.stored or (each.code and each.code.spec.recover) for each in declared
    )
