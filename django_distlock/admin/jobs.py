"""The Jobs page, each job's own page, and the forms of its controls."""

from django import forms
from django.contrib import messages
from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern
from django.utils.html import format_html_join

from django_distlock import wording
from django_distlock.admin import cells
from django_distlock.admin.base import needs_ledger
from django_distlock.admin.changelist import has_words
from django_distlock.admin.job_actions import ID, ReasonForm, SeenForm, acts, counted
from django_distlock.admin.job_failures import FailureViews
from django_distlock.admin.job_rows import JobRow, can_be_steered, is_grave, permission_for
from django_distlock.admin.job_waiting import WaitingViews
from django_distlock.admin.records import results
from django_distlock.models import Job, Schedule
from django_distlock.operations import actions, by_hand, jobs, nodes, waiting
from django_distlock.operations.declared import Declaration, declarations
from django_distlock.operations.jobs import JobSummary
from django_distlock.operations.reading import read
from django_distlock.runs import ledger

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


class PinForm(ReasonForm):
    field_order = ["nodes"]
    nodes = forms.CharField(
        required=False,
        widget=forms.Textarea({"rows": 3}),
        help_text="Names, or patterns such as web-*, with spaces or commas between them.",
    )
    warned_of = forms.CharField(required=False, widget=forms.HiddenInput)

    def __init__(self, request: HttpRequest, job: Job) -> None:
        super().__init__(request, nodes="\n".join(job.nodes))
        self.known = nodes.known_nodes(job.name)

    def clean_nodes(self) -> tuple[str, ...]:
        try:
            patterns = nodes.parse_pin(self.cleaned_data["nodes"], self.known)
        except ValueError as error:
            raise forms.ValidationError(str(error)) from error
        if not patterns:
            raise forms.ValidationError("Enter at least one node. To remove a pin, use Unpin.")
        return patterns

    def has_warned(self) -> bool:
        """Whether the user has seen the warnings for these nodes. The next form says they have."""
        pin = ",".join(self.cleaned_data["nodes"])
        self.data = {**dict(self.data.items()), "warned_of": pin}
        return bool(self.cleaned_data["warned_of"] == pin)


class JobAdmin(FailureViews, WaitingViews):
    ordering = ["name"]
    search_fields = ["name"]

    class Media:
        css = {"all": ["django_distlock/admin.css", "django_distlock/jobs.css"]}

    def get_urls(self) -> list[URLPattern]:
        return [
            self.route("", self.changelist_view, "changelist"),
            self.route(f"{ID}/change/", self.job_view, "change"),
            self.route(f"{ID}/({'|'.join(_EFFECTS)})/", self.action_view, "action"),
            *self.failure_urls(),
            *self.waiting_urls(),
        ]

    @needs_ledger
    def changelist_view(self, request: HttpRequest, extra_context: object = None) -> HttpResponse:
        self.require_view_permission(request)
        status, query = self.status(request, with_jobs=True), request.GET.get("q", "").strip()
        self.require_ledger(request)
        everything = status.jobs or []
        _store_new_jobs(everything)
        found = [each for each in everything if has_words(query, *_searched(each))]
        found.sort(key=_urgency)
        page = Paginator(found, self.list_per_page).get_page(request.GET.get("p"))
        changes, now = actions.last_changes([each.job for each in page]), ledger.now()
        rows = [JobRow(self, request, each, changes, now) for each in page]
        return self.render_page(
            request,
            "jobs",
            title="Jobs",
            status=status,
            problems=wording.problems(status),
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
        job, now = self.job(request, pk), ledger.now()
        [summary] = jobs.summaries([job], declarations(stored_of=job.name))
        runs = summary.recent[::-1] if self.sees_runs(request) else []
        stored = Schedule.objects.filter(job=job.name).values("pk")[:1]
        has_stored = self.may_view_schedules(request) and read(stored)
        return self.render_page(
            request,
            "job",
            title=job.name,
            list_url=self.url("job_changelist"),
            row=JobRow(self, request, summary, actions.last_changes([job]), now, on_own_page=True),
            schedulers={(each.node, each.pid): each for each in summary.declared.starters(job)},
            stored_url=has_stored and self.url("schedule_changelist", job=job.name),
            failures=self.failures_context(request, job, summary.failed_keys, summary.failures),
            waiting=self.waiting_context(request, summary),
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

    @acts
    def action_view(self, request: HttpRequest, pk: str, action: str) -> HttpResponse:
        self.require_permission(request, permission_for(action))
        job = self.job(request, pk)
        declared = declarations(stored_of=job.name).get(job.name, Declaration())
        if action == "run":
            return self._run_view(request, job, declared)
        if action in ("pause", "pin") and not can_be_steered(declared):
            raise ValueError(f"{job.name} has audit=False, so it cannot be paused or pinned.")
        return self._control_view(request, job, declared, action)

    def _control_view(
        self, request: HttpRequest, job: Job, declared: Declaration, action: str
    ) -> HttpResponse:
        form = PinForm(request, job) if action == "pin" else ReasonForm(request)
        is_ready, warnings, known = form.is_valid(), [], []
        if isinstance(form, PinForm):
            known = form.known
            if is_ready:
                pinned = Job(name=job.name, nodes=list(form.cleaned_data["nodes"]))
                findings = nodes.pin_findings(pinned, declared, known)
                warnings = [wording.Wording(None)(each) for each in findings]
                is_ready = not warnings or form.has_warned()
        if not is_ready:
            facts = {
                "Job": cells.name(job.name),
                "State": "paused" if job.paused else "active",
                "Pinned to": ", ".join(job.nodes),
                "Known nodes": format_html_join(", ", "{}", ([cells.name(n)] for n in known)),
            }
            return self.render_confirmation(
                request,
                form,
                title=f"{action.capitalize()} job",
                submit=warnings and "Pin anyway",
                facts=facts,
                effect=_EFFECTS[action],
                warnings=_resume_warnings(job)
                if action == "resume"
                else warnings and [f"Nothing is changed yet. With this pin: {' '.join(warnings)}"],
            )
        if action in ("pin", "unpin"):
            event = actions.pin(job, form.cleaned_data.get("nodes", ()), **form.who())
        else:
            event = getattr(actions, action)(job, **form.who())
        if event is None:
            text = f"The job {job.name!r} {_UNCHANGED[action]}. Nothing was changed."
            return self.go_back(request, text, messages.WARNING)
        state = cells.shorten(f"{event.kind} {event.detail}".strip(), 300)
        warning = cells.shorten(" ".join(warnings), 1000)
        return self.report(request, f"The job {job.name!r} is {state}.", warning)

    def _run_view(self, request: HttpRequest, job: Job, declared: Declaration) -> HttpResponse:
        by_hand.check_can_request(job.name, declared)
        by_hand.check_not_paused(job.name)
        obstacle = declared.obstacle(job)
        warnings = [f"{wording.Wording(job.name)(obstacle)} {_WAITS}"] if obstacle else []
        form = SeenForm(request, seen=by_hand.last_request_id(job.name))
        if not form.is_valid():
            return self.render_confirmation(
                request,
                form,
                title="Run now",
                facts={"Job": cells.name(job.name)},
                effect=_EFFECTS["run"],
                warnings=[*warnings, *_tick_warnings(job, declared)],
            )
        if by_hand.request(job, declared, form.cleaned_data["seen"], **form.who()):
            return self.report(request, f"A run of {job.name!r} is requested.", *warnings)
        return self.report(request, "", f"A run of {job.name!r} was already requested.", *warnings)


def _resume_warnings(job: Job) -> list[str]:
    number = waiting.tally(waiting.WAITING.filter(job=job.name))
    text = f"It has {counted(number, 'waiting call')}, which may start as soon as you resume it."
    return [f"{text} You can cancel waiting calls on the job's page."] if number else []


def _tick_warnings(job: Job, declared: Declaration) -> list[str]:
    follows = "The regular call for that tick is then skipped."
    if not declared.code:
        has_ticks = job.once_per or declared.entry
        return [f"If the present tick is free, this run takes it. {follows}"] if has_ticks else []
    if not (tick := by_hand.free_tick(declared.code)):
        return []
    span = f"from {cells.timestamp(tick.start)} to {cells.timestamp(tick.end)} ({cells.zone()})"
    return [f"This run takes the tick {span}, which is still free. {follows}"]


def _urgency(summary: JobSummary) -> tuple[bool, ...]:
    findings = summary.findings
    return not summary.has_problem, not any(map(is_grave, findings)), not findings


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
