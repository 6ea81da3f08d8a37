"""Which jobs are declared, as far as this process and the ledger know, and who can start them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from django.db.models import Count, Max, Min, Q, QuerySet
from django.utils.timezone import get_default_timezone

from django_distlock.db import orm
from django_distlock.jobs import arguments, registry
from django_distlock.jobs.arguments import Arguments, is_large, misfit, why_it_takes_none
from django_distlock.jobs.registry import DeclaredJob
from django_distlock.jobs.spec import matches_node
from django_distlock.jobs.ticks import Cron, Every, parse_once_per, to_micros
from django_distlock.jobs.when import When, parse_when
from django_distlock.models import BeatEntry, Job, Schedule, SchedulerRow
from django_distlock.operations.findings import Finding, Trouble
from django_distlock.operations.reading import read
from django_distlock.runs import ledger
from django_distlock.utils.clock import micros


class Stored(NamedTuple):
    """A job's enabled schedules that have one shape of arguments, and are still to be fired."""

    job: str
    shape: str
    number: int
    example: str  # one's name
    next_run: datetime | None  # None if one was inserted with no check


@dataclass
class Declaration:
    """What declares one job. All is empty for a cron line, and for a job that has been removed."""

    code: DeclaredJob | None = None  # if this process has it
    entry: BeatEntry | None = None  # if a scheduler has seen its schedule, until that is retired
    schedulers: list[SchedulerRow] = field(default_factory=list)  # the live ones that have it
    stored: list[Stored] = field(default_factory=list)

    def needs(self, name: str) -> Sequence[str]:
        """The arguments that a call must give."""
        known = (each.by_job[name].get("needs", ()) for each in self.schedulers)
        return arguments.needs(self.code) if self.code else next(known, ())

    def starters(self, job: Job) -> list[SchedulerRow]:
        """The live schedulers and beats that declare the job, may run it there, and can load it."""
        return [each for each in self._allowed(job) if "error" not in each.by_job[job.name]]

    def obstacle(self, job: Job, need: str = "") -> Finding | None:
        """Why the job's next call cannot start. To try a pin out, pass a `job` that has it."""
        if self.starters(job):
            return None
        for each in self._allowed(job):
            return Finding(Trouble.CANNOT_LOAD, node=each.node, why=each.by_job[job.name]["error"])
        for each in self.schedulers:
            return Finding(Trouble.NO_SCHEDULER_THERE, nodes=_nodes(job, each))
        return Finding(Trouble.NO_SCHEDULER, need=need)

    def _allowed(self, job: Job) -> list[SchedulerRow]:
        """A queue's workers choose the node. Timers share a row, and go by what is overdue."""
        newest = max((each.seen_at for each in self.schedulers), default=0)
        return [
            each
            for each in self.schedulers
            if each.seen_at > newest - micros(86400)  # not an old `--once` by hand
            if each.is_queue or each.is_timer or matches_node(each.node, _nodes(job, each))
        ]

    @property
    def schedule(self) -> Every | Cron | None:
        """The schedule that is fired, which in a deploy may differ from this process's."""
        if self.entry:
            return parse_once_per(self.entry.schedule)
        return self.code.spec.once_per if self.code and self.code.spec.is_scheduled else None


def _nodes(job: Job, scheduler: SchedulerRow) -> list[str]:
    return list(job.nodes or scheduler.by_job[job.name].get("nodes", ()))


def live_schedulers() -> list[SchedulerRow]:
    """The schedulers and beats that have lately shown a sign of life, and the timers."""
    since = to_micros(ledger.now()) - micros(SchedulerRow.ALIVE_FOR)
    live = Q(seen_at__gte=since) | Q(kind=SchedulerRow.Kind.ONCE)
    return read(SchedulerRow.objects.filter(live).order_by("node", "pid"))


def declarations(*, stored_of: str | None = None) -> dict[str, Declaration]:
    """Each declared job by its name, in four queries.

    With `stored_of`, it reads the stored schedules of that job alone.
    """
    registry.autodiscover()  # `current_status` reports what cannot be imported
    return known_declarations(stored_of=stored_of)


def known_declarations(
    *, only_due: bool = False, stored_of: str | None = None
) -> dict[str, Declaration]:
    """Like `declarations`, but it imports none of the project's modules.

    With `only_due`, it reads no stored schedule whose time has yet to come.
    """
    found = {name: Declaration(code) for name, code in registry.declared_jobs().items()}
    for entry in read(BeatEntry.objects.filter(schedule__isnull=False)):
        found.setdefault(entry.name, Declaration()).entry = entry
    for scheduler in live_schedulers():
        for name in scheduler.jobs:
            found.setdefault(name, Declaration()).schedulers.append(scheduler)
    rows = due_schedules(ledger.now()) if only_due else _enabled().filter(ended_at=None)
    rows = rows if stored_of is None else rows.filter(job=stored_of)
    totals = Count("pk"), Min("name"), Count("next_run"), Min("next_run"), Max("fold")
    groups = rows.values_list("job", "shape").annotate(*totals)
    for job, shape, number, example, planned, first, fold in read(groups):
        next_run = due_time(first, fold) if planned == number else None
        stored = Stored(job, shape, number, example, next_run)
        found.setdefault(job, Declaration()).stored.append(stored)
    return found


def _enabled() -> QuerySet[Schedule]:
    return Schedule.objects.filter(enabled__in=[True])  # with `=True`, SQLite would use no index


def due_schedules(now: datetime) -> QuerySet[Schedule]:
    """Without USE_TZ, some are not due yet while an hour repeats. `due_time` tells."""
    return _enabled().filter(next_run__lte=orm.stored(now))


def due_time(next_run: datetime, fold: int) -> datetime:
    return orm.loaded(next_run.replace(fold=fold))


def parse_stored(job: DeclaredJob, schedule: Schedule) -> tuple[When, Arguments]:
    """Raises TypeError or ValueError, since `update()` checks nothing."""
    arguments = Arguments.parse(schedule.args, schedule.kwargs)
    if problem := misfit(job, arguments.shape):
        raise ValueError(problem)
    return parse_when(schedule.when, schedule.timezone, get_default_timezone()), arguments


def unfired(name: str, declared: Declaration) -> Iterator[Finding]:
    """A finding for each group of the job's stored schedules that no scheduler can fire."""
    for group in declared.stored:
        number, example = group.number, group.example
        if not (job := declared.code):
            why = "" if declared.schedulers else f"No job named {name!r} is declared."
        elif not (why := why_it_takes_none(job) or misfit(job, group.shape)):
            number, (example, why) = 1, _first_broken(job, group)
        if why:
            yield Finding(Trouble.UNFIRED, number=number, example=example, why=why)


def _first_broken(job: DeclaredJob, group: Stored) -> tuple[str, str]:
    """Of the rows that were written with no check. They stay due, and so become the oldest."""
    now, alike = ledger.now(), Q(job=group.job, shape=group.shape)
    if group.next_run and group.next_run > now:
        return "", ""
    rows = due_schedules(now) if group.next_run else _enabled().filter(next_run=None, ended_at=None)
    for row in read(rows.filter(alike).order_by("next_run")[: 2 if is_large(group.shape) else 20]):
        try:
            parse_stored(job, row)
        except (TypeError, ValueError) as error:
            return row.name, str(error)
        if not row.next_run:
            return row.name, "It has no next_run. Save it, or use add_schedule()."
    return "", ""
