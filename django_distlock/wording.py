"""The words for what operations/ finds, which the commands and the admin share."""

from dataclasses import dataclass
from datetime import datetime, tzinfo
from typing import Any

from django_distlock.db import orm
from django_distlock.models import Run
from django_distlock.operations import overdue
from django_distlock.operations.findings import Finding
from django_distlock.operations.status import Status
from django_distlock.utils.durations import brief
from django_distlock.utils.text import local_time, suggestion

_NO_SCHEDULER = {
    "schedule": "{It} has a schedule, but no live scheduler or beat fires it.",
    "recover": "{It} has recover=, but no live scheduler or beat would recover it.",
    "call": "A call of {it} waits, but no live scheduler or beat would start it.",
    "": "No live scheduler or beat can start {it}.",
}


@dataclass
class Wording:
    """Words for one job's findings.

    Args:
        job: Its name. None where the name stands above the text.
        zone: For times. The default is TIME_ZONE.
        sees_runs: Whether the reader may see keys, reasons and the names of stored schedules.
    """

    job: str | None
    zone: tzinfo | None = None
    sees_runs: bool = True

    def __call__(self, finding: Finding) -> str:
        return str(getattr(self, f"_{finding.trouble.name.lower()}")(**finding.facts)).strip()

    @property
    def _it(self) -> str:
        return "it" if self.job is None else repr(self.job)

    @property
    def _the_job(self) -> str:
        return "It" if self.job is None else f"The job {self.job!r}"

    @property
    def _of_it(self) -> str:
        return "" if self.job is None else f" of {self.job!r}"

    def _time(self, instant: datetime) -> str:
        return local_time(orm.loaded(instant), self.zone)

    def _reason(self, run: Run) -> str:
        return reason_of(run) if self.sees_runs else ""

    def _shared(self) -> str:
        return (
            f"{self._the_job} is shared by sites with different PREFIXes, so only one of them "
            "gets each tick. Give each site its own database, or its own name for the job."
        )

    def _overdue(self, since: datetime) -> str:
        return f"{self._the_job} is overdue since {self._time(since)}."

    def _missed_in_a_pause(self, since: datetime) -> str:
        return f"{self._overdue(since)} {overdue.PAUSE}"

    def _unfired(self, number: int, example: str, why: str) -> str:
        if not self.sees_runs:
            return f"{number:,} stored schedule(s){self._of_it} are not fired."
        if number > 1:
            return f"{number:,} stored schedules, such as {example!r}, are not fired. {why}"
        return f"The stored schedule {example!r} is not fired. {why}"

    def _no_scheduler(self, need: str) -> str:
        return _NO_SCHEDULER[need].format(It=self._the_job, it=self._it)

    def _no_scheduler_there(self, nodes: list[str]) -> str:
        return f"{self._the_job} runs only on {', '.join(nodes)}, where no scheduler is alive."

    def _cannot_load(self, node: str, why: str) -> str:
        return f"The scheduler on {node} cannot start {self._it}. {why} Its log has the error."

    def _failed(self, number: int, runs: list[Run]) -> str:
        if number == 1 and runs:
            run, outcome = runs[0], outcome_of(runs[0])
            which = f" for {_subject(run)}" if self.sees_runs and _subject(run) else ""
            if run.status == Run.Status.SKIPPED:
                at = self._time(run.started_at)
                return f"A call{self._of_it}{which} was dropped at {at}. {self._reason(run)}"
            where = f"It started at {self._time(run.started_at)} on {run.node}."
            return f"The last run{self._of_it}{which} {outcome}. {where} {self._reason(run)}"
        newest = "; ".join(
            f"{_subject(run) or 'no key'} {outcome_of(run)} (run {run.pk})" for run in runs
        )
        newest = f" The newest: {newest}." if newest and self.sees_runs else ""
        return f"{self._the_job} has {number:,} failed key{'s' * (number > 1)}.{newest}"

    def _lock_lost(self, run: Run) -> str:
        what = f"{self._the_job} is still running on {run.node}, with its lock lost."
        return f"{what} {self._reason(run)}"

    def _silent(self, run: Run) -> str:
        return (
            f"It is unknown whether {self._it} is still running on {run.node}: it has gone silent."
        )

    def _slow(self, elapsed: float, typical: float | None) -> str:
        usual = (
            "None of its recent runs has succeeded"
            if typical is None
            else f"It usually takes {brief(typical)}"
        )
        return f"{self._the_job} has run for {brief(elapsed)}. {usual}."

    def _dropped(self, run: Run) -> str:
        return (
            f"A call{self._of_it} was dropped at {self._time(run.started_at)}. {self._reason(run)}"
        )

    def _waiting(self, number: int, elapsed: float) -> str:
        return f"{number:,} call(s){self._of_it} wait. The oldest was due {brief(elapsed)} ago."

    def _unknown_node(self, pattern: str, known: Any) -> str:
        hint = suggestion(pattern, known)
        return f"{self._the_job} is pinned to {pattern!r}, which matches no known node. {hint}"


def _subject(run: Run) -> str:
    """What tells a run from the others of its job."""
    name = run.schedule if run.key == run.job else run.key
    name = name if len(name) <= 60 else f"{name[:30]}\N{HORIZONTAL ELLIPSIS}{name[-29:]}"
    return repr(name) if name else ""


def outcome_of(run: Run) -> str:
    return {"skipped": "was dropped", "lost": "is lost"}.get(run.status, run.status)


def reason_of(run: Run) -> str:
    """A forced release stays on record, although the run's end replaces its reason."""
    if run.released_by and run.finished_at:
        return f"Its lock was released by {run.released_by}. {run.reason}".rstrip()
    return run.reason


def problems(status: Status) -> list[str]:
    """What makes `distlock status` exit with 1."""
    return [
        *status.backend_problems.values(),
        *filter(None, [status.ledger_error]),
        *status.import_problems,
        *_of_jobs(status, are_problems=True),
        *(overdue.text("beat entry", *each) for each in status.overdue_beat_entries or ()),
    ]


def warnings(status: Status) -> list[str]:
    return [*status.backend_warnings, *_of_jobs(status, are_problems=False)]


def _of_jobs(status: Status, *, are_problems: bool) -> list[str]:
    found = ((each.job.name, finding) for each in status.jobs or () for finding in each.findings)
    return [Wording(name)(finding) for name, finding in found if finding.is_problem == are_problems]
