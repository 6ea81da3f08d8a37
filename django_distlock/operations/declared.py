"""Which jobs are declared, as far as this process and the ledger know, and who can start them."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from django.db.models import Count, Min, Q

from django_distlock.db import orm
from django_distlock.jobs import registry
from django_distlock.jobs.registry import DeclaredJob
from django_distlock.jobs.ticks import Cron, Every, parse_once_per, to_micros
from django_distlock.models import BeatEntry, Schedule, SchedulerRow
from django_distlock.operations.reading import read
from django_distlock.runs import ledger
from django_distlock.utils.clock import micros


class Stored(NamedTuple):
    """A job's enabled schedules that have one shape of arguments, and are still to be fired."""

    job: str
    shape: str
    number: int
    example: str  # one's name
    next_run: datetime


@dataclass
class Declaration:
    """What declares one job. All is empty for a cron line, and for a job that has been removed."""

    code: DeclaredJob | None = None  # if this process has it
    entry: BeatEntry | None = None  # if a scheduler has seen its schedule, until that is retired
    schedulers: list[SchedulerRow] = field(default_factory=list)  # the live ones that have it
    stored: list[Stored] = field(default_factory=list)

    @property
    def schedule(self) -> Every | Cron | None:
        """The schedule that is fired, which in a deploy may differ from this process's."""
        if self.entry:
            return parse_once_per(self.entry.schedule)
        return self.code.spec.once_per if self.code and self.code.spec.is_scheduled else None


def live_schedulers() -> list[SchedulerRow]:
    """The schedulers and beats that have lately shown a sign of life, and the timers."""
    since = to_micros(ledger.now()) - micros(SchedulerRow.ALIVE_FOR)
    live = Q(seen_at__gte=since) | Q(kind=SchedulerRow.Kind.ONCE)
    return read(SchedulerRow.objects.filter(live).order_by("node", "pid"))


def declarations() -> dict[str, Declaration]:
    """Each declared job by its name, in three queries."""
    registry.autodiscover()  # `current_status` reports what cannot be imported
    return known_declarations()


def known_declarations() -> dict[str, Declaration]:
    """Like `declarations`, but it imports none of the project's modules."""
    found = {name: Declaration(code) for name, code in registry.declared_jobs().items()}
    for entry in read(BeatEntry.objects.filter(schedule__isnull=False)):
        found.setdefault(entry.name, Declaration()).entry = entry
    for scheduler in live_schedulers():
        for name in scheduler.jobs:
            found.setdefault(name, Declaration()).schedulers.append(scheduler)
    groups = Schedule.objects.filter(enabled=True, next_run__isnull=False).values_list(
        "job", "shape"
    )
    for *row, next_run in read(groups.annotate(n=Count("*"), one=Min("name"), at=Min("next_run"))):
        stored = Stored(*row, next_run=orm.loaded(next_run))  # type: ignore[misc]
        found.setdefault(stored.job, Declaration()).stored.append(stored)
    return found
