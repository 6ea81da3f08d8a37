"""How each job is doing, and its controls."""

from contextlib import suppress
from typing import Any

from django import forms
from django.contrib import messages
from django.contrib.admin.views.main import ChangeList
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404
from django.urls import URLPattern, path, re_path

from django_distlock.admin import cells
from django_distlock.admin.base import ReadOnlyAdmin
from django_distlock.errors import LockUnavailable
from django_distlock.jobs.spec import node_patterns
from django_distlock.models import Job
from django_distlock.operations import actions, by_hand, jobs
from django_distlock.operations.declared import Declaration, declarations
from django_distlock.operations.jobs import JobSummary
from django_distlock.utils.durations import brief

_ACTIONS = {
    "run": "A scheduler or a beat starts the job once its lock is free, even if its tick is used.",
    "pause": "Within a second, every node skips this job. A run under way goes on.",
    "resume": "The job runs again from its next call. Skipped calls are not made up for.",
    "pin": "Within a second, only these nodes run this job, whatever its code names.",
}
_WAITS = "The request waits for an hour, and is then dropped."


class ReasonForm(forms.Form):
    reason = forms.CharField(
        max_length=actions.LONGEST_REASON, required=False, help_text="Optional."
    )


class PinForm(ReasonForm):
    field_order = ["nodes"]
    nodes = forms.CharField(
        required=False,
        widget=forms.Textarea({"rows": 4}),
        help_text="Names or patterns such as web-*, one to a line. Leave it empty to unpin.",
    )

    def clean_nodes(self) -> tuple[str, ...]:
        try:
            return node_patterns(self.cleaned_data["nodes"])
        except ValueError as error:
            raise forms.ValidationError(str(error)) from error


class JobChangeList(ChangeList):
    def get_results(self, request: HttpRequest) -> None:
        declared = declarations()
        jobs.store_declared_jobs(declared)
        super().get_results(request)
        admin: Any = self.model_admin
        allowed = [action for action in _ACTIONS if admin.has_permission(request, f"{action}_job")]
        self.sees_runs = admin.has_permission(request, "view_run")
        summaries = jobs.summaries(list(self.result_list), declared)
        self.rows = [_row(admin, each, allowed) for each in summaries]
        self.overdue_entries = [(name, cells.time(at)) for name, at in jobs.overdue_beat_entries()]


def _row(admin: ReadOnlyAdmin, summary: JobSummary, allowed: list[str]) -> dict[str, object]:
    job, last, schedule = summary.job, summary.last, summary.declared.schedule
    offered = {"pin", "resume" if job.paused else "pause"}
    with suppress(ValueError):
        by_hand.check_can_request(job.name, summary.declared)
        offered |= set() if job.paused else {"run"}
    return {
        "job": job,
        "name": cells.dotted(job.name),
        "runs_url": admin.url("run_changelist", job=job.name),
        "overdue_since": cells.time(summary.overdue_since),
        "schedule": schedule and schedule.describe(),
        "next_run": cells.time(summary.next_run),
        "has_scheduler": bool(summary.declared.schedulers),
        "last": last,
        "last_url": last and admin.url("run_change", last.pk),
        "last_outcome": last and cells.outcome(last.status),
        "last_start": last and cells.time(last.started_at),
        "last_success": cells.time(summary.last_success),
        "typical": brief(summary.typical_duration),
        "chart": last and cells.chart(summary.recent),
        "actions": [
            ("run now" if each == "run" else each, admin.url("job_action", job.pk, each))
            for each in allowed
            if each in offered
        ],
    }


class JobAdmin(ReadOnlyAdmin):
    change_list_template = "admin/django_distlock/jobs.html"
    ordering = ["name"]
    search_fields = ["name"]

    def get_urls(self) -> list[URLPattern]:
        view, action = self.admin_site.admin_view, r"^([0-9]{1,18})/(run|pause|resume|pin)/$"
        return [
            path("", view(self.changelist_view), name="django_distlock_job_changelist"),
            re_path(action, view(self.action_view), name="django_distlock_job_action"),
        ]

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[ChangeList]:
        return JobChangeList

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        try:
            return super().changelist_view(request, extra_context)
        except LockUnavailable as error:
            self.message_user(request, str(error), messages.ERROR)
            return self.render_page(request, "page", title="Jobs")

    def action_view(self, request: HttpRequest, pk: str, action: str) -> HttpResponse:
        self.require_permission(request, f"{action}_job")
        job = get_object_or_404(self.get_queryset(request), pk=pk)
        if action == "run":
            try:
                return self._run_view(request, job)
            except ValueError as error:
                return self.back_to_list(request, f"Nothing was started. {error}", messages.ERROR)
            except LockUnavailable as error:
                return self.back_to_list(
                    request, f"The request is not confirmed. {error}", messages.ERROR
                )
        form = (PinForm if action == "pin" else ReasonForm)(
            request.POST if request.method == "POST" else None,
            initial={"nodes": "\n".join(job.nodes)},
        )
        if form.is_valid():
            actor = str(request.user.get_username())
            try:
                event = getattr(actions, action)(job, actor=actor, **form.cleaned_data)
            except LockUnavailable as error:
                return self.back_to_list(request, f"Nothing was changed. {error}", messages.ERROR)
            done = f"The job {job.name!r} is {event.kind} {event.detail}".strip()
            return self.back_to_list(request, f"{cells.shorten(done, 500)}.")
        facts = {"Job": cells.name(job.name), "State": "paused" if job.paused else "active"}
        title = f"{action.capitalize()} job"
        return self.render_confirmation(
            request, form, title=title, facts=facts, effect=_ACTIONS[action]
        )

    def _run_view(self, request: HttpRequest, job: Job) -> HttpResponse:
        declared = declarations().get(job.name, Declaration())
        by_hand.check_can_request(job.name, declared)
        obstacle = by_hand.why_it_may_wait(job, declared)
        warning = obstacle and f"{obstacle} {_WAITS}"
        form = ReasonForm(request.POST if request.method == "POST" else None)
        if not form.is_valid():
            facts = {"Job": cells.name(job.name), "Warning": warning}
            return self.render_confirmation(
                request, form, title="Run now", facts=facts, effect=_ACTIONS["run"]
            )
        actor = str(request.user.get_username())
        event = by_hand.request(job, declared, actor=actor, **form.cleaned_data)
        done = f"A run of {job.name!r} {'is' if event else 'was already'} requested. {warning}"
        level = messages.SUCCESS if event and not warning else messages.WARNING
        return self.back_to_list(request, done.strip(), level)
