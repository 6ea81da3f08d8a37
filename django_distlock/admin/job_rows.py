"""A job's summary, worded for the Jobs page and for the job's own page."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from django.http import HttpRequest
from django.utils.html import format_html, format_html_join

from django_distlock.admin import cells, charts
from django_distlock.admin.job_actions import JobViews
from django_distlock.admin.job_failures import subject
from django_distlock.models import Event
from django_distlock.operations import by_hand
from django_distlock.operations.declared import Declaration
from django_distlock.operations.findings import Finding, Trouble
from django_distlock.operations.jobs import JobSummary
from django_distlock.utils.durations import brief
from django_distlock.wording import Wording


@dataclass
class JobRow:
    admin: JobViews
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
        return [
            ("problem" if is_grave(each) else "warning", self._worded(each))
            for each in self.summary.findings
        ]

    def _worded(self, finding: Finding) -> str:
        sees_runs, runs = self.admin.sees_runs(self.request), self.summary.failures
        words, longest = Wording(None, cells.zone(), sees_runs), 400 if self.on_own_page else 240
        if finding.trouble is not Trouble.FAILED or not (sees_runs and runs):
            return cells.shorten(words(finding), longest)
        links = [(self.admin.url("run_change", run.pk), subject(run)) for run in runs]
        if (number := self.summary.failed_keys) == 1:
            text = cells.shorten(words(finding), longest)
            return format_html(
                '{} <a class="distlock-brief" href="{}">&rsaquo; Open the run</a>',
                text,
                links[0][0],
            )
        if more := number - len(runs):
            url = self.admin.url("job_failures", self.summary.job.pk)
            links.append((url, f"and {more:,} more"))
        text = words(Finding(Trouble.FAILED, number=number, runs=[]))
        newest = format_html_join(", ", '<a href="{}">{}</a>', links)
        return format_html("{} The newest: {}.", text, newest)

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
            return charts.large(self.summary.recent, self.now, self.summary.typical_duration)
        return charts.small(self.summary.recent, self.now)

    def actions(self) -> list[tuple[str, str]]:
        """The label and the address of each action that applies, and that the user may take."""
        job, offered = self.summary.job, []
        if not job.paused:
            with suppress(ValueError):
                by_hand.check_can_request(job.name, self.summary.declared)
                offered.append("run")
        steers = can_be_steered(self.summary.declared)
        applies = {
            "pause": steers and not job.paused,
            "resume": job.paused,
            "pin": steers,
            "unpin": job.nodes,
        }
        offered += [action for action, it_does in applies.items() if it_does]
        found = [
            (
                "Run now" if action == "run" else action.capitalize(),
                self.admin.action_url(self.request, "job_action", job.pk, action),
            )
            for action in offered
            if self.admin.has_permission(self.request, permission_for(action))
        ]
        # With failed keys, their table has this link.
        is_dropped = self.on_own_page and self.summary.dropped and not self.summary.failed_keys
        if is_dropped and (url := self.admin.offer(self.request, "dismiss_all", job.pk)):
            found.append(("Dismiss", url))
        return found

    def _time(self, instant: datetime | None) -> str:
        relative = cells.relative(instant, self.now)
        if instant and self.on_own_page:
            return format_html("{} ({})", cells.time(instant), relative)
        return relative


def is_grave(finding: Finding) -> bool:
    """A failure is only a warning to `distlock status`. It is red here, as its outcome is."""
    return finding.is_problem or finding.trouble in (Trouble.FAILED, Trouble.LOCK_LOST)


def can_be_steered(declared: Declaration) -> bool:
    """A job with audit=False never reads its pause or its pin."""
    return not declared.code or declared.code.spec.audit


def permission_for(action: str) -> str:
    return f"{action.removeprefix('un')}_job"
