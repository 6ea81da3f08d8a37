"""The Jobs page, each job's own page, and the forms of its controls."""

from typing import Any

from django import forms
from django.contrib import messages
from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404
from django.urls import URLPattern, path, re_path
from django.utils.html import format_html, format_html_join

from django_distlock.admin import cells
from django_distlock.admin.base import ReadOnlyAdmin, needs_ledger
from django_distlock.admin.changelist import has_words
from django_distlock.admin.job_rows import JobRow, permission_for
from django_distlock.admin.records import results
from django_distlock.errors import LockUnavailable
from django_distlock.jobs.ticks import from_micros
from django_distlock.models import Job, Schedule
from django_distlock.operations import actions, by_hand, jobs, nodes
from django_distlock.operations.declared import Declaration, declarations
from django_distlock.operations.jobs import JobSummary
from django_distlock.operations.reading import read
from django_distlock.operations.waiting import WAITING
from django_distlock.runs import ledger
from django_distlock.wording import Wording

_EFFECTS = {
    "run": "A scheduler or a beat starts the job once its lock is free, even if its tick is used.",
    "pause": "Within a second, every node skips this job. A run under way goes on.",
    "resume": "The job runs again from its next call. Skipped calls are not made up for.",
    "pin": "Within a second, only these nodes run this job, whatever its code names.",
    "unpin": "Within a second, the job runs on the nodes that its code names, or else on any.",
}
_UNCHANGED = {
    "pause": "is already paused",
    "resume": "is not paused",
    "pin": "is already pinned so",
    "unpin": "is not pinned",
}
_WAITS = "The request waits for an hour, and is then dropped."
_CALLS_SHOWN = 20


class ReasonForm(forms.Form):
    reason = forms.CharField(
        max_length=actions.LONGEST_REASON,
        required=False,
        help_text="Optional. Recorded with your name.",
    )


class PinForm(ReasonForm):
    field_order = ["nodes"]
    nodes = forms.CharField(
        required=False,
        widget=forms.Textarea({"rows": 3}),
        help_text="Names, or patterns such as web-*, with spaces or commas between them.",
    )

    def __init__(self, data: Any, job: Job, known: list[str]) -> None:
        super().__init__(data, initial={"nodes": "\n".join(job.nodes)})
        self._known = known

    def clean_nodes(self) -> tuple[str, ...]:
        try:
            return nodes.parse_pin(self.cleaned_data["nodes"], self._known)
        except ValueError as error:
            raise forms.ValidationError(str(error)) from error


class JobAdmin(ReadOnlyAdmin):
    ordering = ["name"]
    search_fields = ["name"]

    def get_urls(self) -> list[URLPattern]:
        view, job = self.admin_site.admin_view, "^([0-9]{1,18})"
        action = f"{job}/({'|'.join(_EFFECTS)})/$"
        return [
            path("", view(self.changelist_view), name="django_distlock_job_changelist"),
            re_path(f"{job}/change/$", view(self.job_view), name="django_distlock_job_change"),
            re_path(action, view(self.action_view), name="django_distlock_job_action"),
            re_path(
                "^run/([0-9]{1,18})/again/$",
                view(self.rerun_view),
                name="django_distlock_job_rerun",
            ),
            re_path(
                "^run/([0-9]{1,18})/dismiss/$",
                view(self.rerun_view),
                name="django_distlock_job_dismiss",
            ),
        ]

    @needs_ledger
    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        self.require_view_permission(request)
        status, query = self.status(request, with_jobs=True), request.GET.get("q", "").strip()
        self.require_ledger(request)
        everything = status.jobs or []
        _store_new_jobs(everything)
        found = [each for each in everything if has_words(query, *_searched(each))]
        found.sort(key=lambda each: (not each.has_problem, not each.findings))
        page = Paginator(found, self.list_per_page).get_page(request.GET.get("p"))
        changes, now = actions.last_changes([each.job for each in page]), ledger.now()
        rows = [JobRow(self, request, each, changes, now) for each in page]
        return self.render_page(
            request,
            "jobs",
            title="Jobs",
            status=status,
            query=query,
            page=page,
            rows=rows,
            in_trouble=sum(bool(each.findings) for each in everything),
            paused=sum(each.job.paused for each in everything),
            overdue_entries=[(n, cells.time(at)) for n, at in status.overdue_beat_entries or ()],
            scheduler_last_seen=cells.relative(status.scheduler_last_seen, now),
        )

    @needs_ledger
    def job_view(self, request: HttpRequest, pk: str) -> HttpResponse:
        self.require_view_permission(request)
        job, now = self._job(request, pk), ledger.now()
        [summary] = jobs.summaries([job], declarations())
        sees_runs = self.has_permission(request, "view_run")
        runs = summary.recent[::-1] if sees_runs else []
        stored = Schedule.objects.filter(job=job.name).values("pk")[:1]
        has_stored = self.may_view_schedules(request) and read(stored)
        calls = [
            (call, cells.time(from_micros(call.fired_at)), call.reason if sees_runs else "")
            for call in read(WAITING.filter(job=job.name)[: _CALLS_SHOWN + 1])
        ]
        return self.render_page(
            request,
            "job",
            title=job.name,
            list_url=self.url("job_changelist"),
            row=JobRow(self, request, summary, actions.last_changes([job]), now, on_own_page=True),
            schedulers={(each.node, each.pid): each for each in summary.declared.schedulers},
            stored_url=has_stored and self.url("schedule_changelist", job=job.name),
            calls=calls[:_CALLS_SHOWN],
            more_calls=len(calls) > _CALLS_SHOWN,
            runs=[
                (run, self.url("run_change", run.pk), cells.time(run.started_at), cells.key(run), r)
                for run, r in zip(runs, results(self, runs), strict=True)
            ],
            record_links=[
                (label, self.url(f"{model}_changelist", job=job.name))
                for model, label in (("run", "All runs and skips"), ("event", "Events"))
                if self.has_permission(request, f"view_{model}")
            ],
        )

    @needs_ledger
    def action_view(self, request: HttpRequest, pk: str, action: str) -> HttpResponse:
        self.require_permission(request, permission_for(action))
        job = self._job(request, pk)
        if action != "run":
            return self._control_view(request, job, action)
        try:
            return self._run_view(request, job)
        except ValueError as error:
            return self.go_back(request, f"Nothing was started. {error}", messages.ERROR)
        except LockUnavailable as error:
            return self.go_back(request, f"The request is not confirmed. {error}", messages.ERROR)

    def rerun_view(self, request: HttpRequest, pk: str) -> HttpResponse:
        return self.go_back(request, "Use `distlock rerun`.", messages.WARNING)

    def back_url(self, request: HttpRequest) -> str:
        if request.GET.get("back") == "job" and request.resolver_match:
            return self.url("job_change", request.resolver_match.args[0])
        return super().back_url(request)

    def _job(self, request: HttpRequest, pk: str) -> Job:
        self.require_ledger(request)
        job: Job = get_object_or_404(self.get_queryset(request), pk=pk)
        return job

    def _control_view(self, request: HttpRequest, job: Job, action: str) -> HttpResponse:
        data = request.POST if request.method == "POST" else None
        known = nodes.known_nodes(job.name) if action == "pin" else []
        form = PinForm(data, job, known) if action == "pin" else ReasonForm(data)
        if not form.is_valid():
            facts = {
                "Job": cells.name(job.name),
                "State": "paused" if job.paused else "active",
                "Pinned to": ", ".join(job.nodes),
                "Known nodes": format_html_join(", ", "{}", ([cells.name(n)] for n in known)),
            }
            title = f"{action.capitalize()} job"
            return self.render_confirmation(
                request, form, title=title, facts=facts, effect=_EFFECTS[action]
            )
        who = {"actor": str(request.user.get_username()), "reason": form.cleaned_data["reason"]}
        if action in ("pin", "unpin"):
            event = actions.pin(job, form.cleaned_data.get("nodes", ()), **who)
            action = "pin" if job.nodes else "unpin"
        else:
            event = getattr(actions, action)(job, **who)
        found = nodes.pin_findings(job, declarations().get(job.name, Declaration()), known)
        warnings = [*map(Wording(job.name), found)] if action == "pin" else []
        if warnings:
            text = cells.shorten(" ".join(warnings), 1000)
            url = self.url("job_action", job.pk, "unpin")
            unpin = format_html('{} <a href="{}">Unpin</a>', text, url)
            return self.go_back(request, unpin, messages.WARNING)
        if event is None:
            text = f"The job {job.name!r} {_UNCHANGED[action]}. Nothing was changed."
            return self.go_back(request, text, messages.WARNING)
        state = "unpinned" if action == "unpin" else f"{event.kind} {event.detail}".strip()
        return self.go_back(request, f"The job {job.name!r} is {cells.shorten(state, 300)}.")

    def _run_view(self, request: HttpRequest, job: Job) -> HttpResponse:
        declared = declarations().get(job.name, Declaration())
        by_hand.check_can_request(job.name, declared)
        obstacle = declared.obstacle(job)
        warning = f"{Wording(job.name)(obstacle)} {_WAITS}" if obstacle else ""
        form = ReasonForm(request.POST if request.method == "POST" else None)
        if not form.is_valid():
            facts = {"Job": cells.name(job.name), "Warning": warning}
            return self.render_confirmation(
                request, form, title="Run now", facts=facts, effect=_EFFECTS["run"]
            )
        actor = str(request.user.get_username())
        event = by_hand.request(
            job, declared, by_hand.last_request_id(job.name), actor=actor, **form.cleaned_data
        )
        done = f"A run of {job.name!r} {'is' if event else 'was already'} requested. {warning}"
        level = messages.SUCCESS if event and not warning else messages.WARNING
        return self.go_back(request, done.strip(), level)


def _store_new_jobs(summaries: list[JobSummary]) -> None:
    """Give a row to each declared job that was never called, since its links need an id."""
    if new := {each.job.name: each for each in summaries if each.job.pk is None}:
        jobs.store_declared_jobs({name: each.declared for name, each in new.items()})
        for job in jobs.all_jobs():
            if job.name in new:
                new[job.name].job = job


def _searched(summary: JobSummary) -> list[str]:
    job, last = summary.job, summary.last
    words = [job.name, *job.nodes, "paused" if job.paused else ""]
    return [*words, last.node, last.status] if last else words
