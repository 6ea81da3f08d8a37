"""A job's summary, worded for the Jobs page and for the job's own page."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from django.http import HttpRequest
from django.utils.html import format_html

from django_distlock.admin import cells, charts
from django_distlock.admin.base import ReadOnlyAdmin
from django_distlock.models import Event
from django_distlock.operations import by_hand
from django_distlock.operations.jobs import JobSummary
from django_distlock.utils.durations import brief
from django_distlock.wording import Wording


@dataclass
class JobRow:
    admin: ReadOnlyAdmin
    request: HttpRequest
    summary: JobSummary
    changes: Mapping[tuple[str, str], Event]  # from `actions.last_changes`
    now: datetime
    on_own_page: bool = False

    def name(self) -> str:
        return cells.dotted(self.summary.job.name)

    def url(self) -> str:
        return self.admin.url("job_change", self.summary.job.pk)

    def findings(self) -> list[tuple[str, str]]:
        """The level and the text of each thing that `distlock status` says about the job."""
        words = Wording(None, cells.zone(), self.admin.has_permission(self.request, "view_run"))
        return [("problem" if f.is_problem else "warning", words(f)) for f in self.summary.findings]

    def needs_attention(self) -> bool:
        return bool(self.summary.findings)

    def paused_by(self) -> str:
        return self._who(Event.Kind.PAUSED)

    def pinned_by(self) -> str:
        return self._who(Event.Kind.PINNED)

    def _who(self, kind: str) -> str:
        if not (event := self.changes.get((self.summary.job.name, kind))):
            return "(no event says by whom)"
        why = event.reason if self.on_own_page else cells.shorten(event.reason, 120)
        when = self._time(event.created_at)
        return format_html("by {}, {}{}", event.actor, when, why and f": \u201c{why}\u201d")

    def schedule(self) -> str:
        declared = self.summary.declared
        if count := sum(each.number for each in declared.stored):
            stored = f"{count:,} stored schedule{'s' * (count > 1)}"
            return f"{declared.schedule.describe()}, and {stored}" if declared.schedule else stored
        return declared.schedule.describe() if declared.schedule else ""

    def next_run(self) -> str:
        return self._time(self.summary.next_run)

    def last_success(self) -> str:
        return self._time(self.summary.last_success)

    def last_run(self) -> str:
        if not (run := self.summary.last):
            return ""
        outcome = cells.outcome(run)
        if self.admin.has_permission(self.request, "view_run"):
            url = self.admin.url("run_change", run.pk)
            outcome = format_html('<a href="{}">{}</a>', url, outcome)
        line = format_html("{} on {}", outcome, run.node)
        return cells.with_note(line, self._time(run.started_at))

    def typical(self) -> str:
        return brief(self.summary.typical_duration)

    def chart(self) -> str:
        if self.on_own_page:
            return charts.large(self.summary.recent, self.summary.typical_duration)
        return charts.small(self.summary.recent)

    def actions(self) -> list[tuple[str, str]]:
        """The label and the address of each action that applies, and that the user may take."""
        job, offered = self.summary.job, []
        if not job.paused:
            with suppress(ValueError):
                by_hand.check_can_request(job.name, self.summary.declared)
                offered.append("run")
        offered += ["resume" if job.paused else "pause", "pin", *(["unpin"] if job.nodes else [])]
        query = {"back": "job"} if self.on_own_page else {}
        return [
            (
                "Run now" if action == "run" else action.capitalize(),
                self.admin.url("job_action", job.pk, action, **query),
            )
            for action in offered
            if self.admin.has_permission(self.request, permission_for(action))
        ]

    def _time(self, instant: datetime | None) -> str:
        relative = cells.relative(instant, self.now)
        if instant and self.on_own_page:
            return format_html("{} ({})", cells.time(instant), relative)
        return relative


def permission_for(action: str) -> str:
    return f"{action.removeprefix('un')}_job"
