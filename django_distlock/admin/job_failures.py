"""A job's failed keys: their list, Run again and Dismiss."""

import re

from django.contrib import messages
from django.db.models import Count, Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404
from django.urls import URLPattern

from django_distlock.admin import cells
from django_distlock.admin.base import needs_ledger
from django_distlock.admin.job_actions import (
    ID,
    InTime,
    JobViews,
    ReasonForm,
    SeenForm,
    acts,
    counted,
)
from django_distlock.jobs import registry
from django_distlock.jobs.registry import DeclaredJob
from django_distlock.models import Failure, Job, Run
from django_distlock.operations import by_hand, jobs, reruns
from django_distlock.operations.declared import Declaration, declarations
from django_distlock.operations.reading import read
from django_distlock.runs import ledger
from django_distlock.wording import Wording, reason_of

_DISMISS = "The job stops asking for attention over this. Nothing runs, and the records stay."
_PRESENT = "Those that its stored schedule has now, which may have changed since."


class FailureViews(JobViews):
    def failure_urls(self) -> list[URLPattern]:
        return [
            self.route(f"{ID}/failures/", self.failures_view, "failures"),
            self.route(f"{ID}/failures/again/", self.rerun_all_view, "rerun_all"),
            self.route(f"{ID}/failures/dismiss/", self.dismiss_all_view, "dismiss_all"),
            self.route(f"run/{ID}/again/", self.rerun_view, "rerun"),
            self.route(f"run/{ID}/dismiss/", self.dismiss_view, "dismiss"),
        ]

    def failures_context(
        self, request: HttpRequest, job: Job, count: int, runs: list[Run]
    ) -> dict[str, object]:
        """For failed_keys.html."""
        sees_runs = self.sees_runs(request)
        rows = [
            {
                "url": self.url("run_change", run.pk),
                "subject": subject(run),
                "outcome": cells.outcome(run),
                "reason": reason_of(run),
                "at": cells.time(run.finished_at),
                "obstacle": obstacle,
                "rerun": not (obstacle or job.paused) and self.offer(request, "rerun", run.pk),
                "dismiss": self.offer(request, "dismiss", run.pk),
            }
            for run, _, obstacle in reruns.plan(_code(job.name), runs if sees_runs else [])
        ]
        is_keyless = count == 1 and all(run.key == run.job for run in runs)
        is_hopeless = len(rows) == count and all(row["obstacle"] for row in rows)
        return {
            "count": "1 failure" if is_keyless else counted(count, "failed key"),
            "rows": rows,
            "all": sees_runs and count > len(rows) and self.url("job_failures", job.pk),
            "rerun": not (job.paused or is_hopeless) and self.offer(request, "rerun_all", job.pk),
            "dismiss": count and self.offer(request, "dismiss_all", job.pk),
        }

    @needs_ledger
    def failures_view(self, request: HttpRequest, pk: str) -> HttpResponse:
        self.require_view_permission(request)
        self.require_permission(request, "view_run")
        job, size = self.job(request, pk), self.list_per_page
        keys = _failed_keys(job)
        if last := re.fullmatch(f"{ID}-{ID}", request.GET.get("after", "")):
            keys = keys.filter(Q(at__lt=last[1]) | Q(run_id__lt=last[2]), at__lte=last[1])
        found = read(keys[: size + 1])
        context = self.failures_context(request, job, _count(job), _runs(found[:size]))
        return self.render_page(
            request,
            "job_failures",
            title=f"Failed keys of {job.name}",
            list_url=self.url("job_changelist"),
            job_url=self.url("job_change", job.pk),
            failures=context | {"all": ""},
            is_continued=bool(last),
            older=len(found) > size and f"{found[-2].at}-{found[-2].run_id}",
        )

    @acts
    def rerun_view(self, request: HttpRequest, pk: str) -> HttpResponse:
        run, form = self._run(request, pk), ReasonForm(request)
        [plan] = reruns.plan(code := _code(run.job), [run])
        if plan.obstacle or not code:
            raise ValueError(f"Run {run.pk} cannot be run again. {self._why(request, [plan])}")
        by_hand.check_not_paused(run.job)
        warning = _why_it_will_wait(run.job)
        if not form.is_valid():
            facts = self._facts(request, run) | {
                "Tick": f"{cells.timestamp(run.tick)} ({cells.zone()})" if run.tick else "None",
                "Arguments": _PRESENT if run.schedule else "None",
            }
            tick = " for this run's own tick" if run.tick else ""
            effect = f"A scheduler or a beat starts the job again{tick}, once its lock is free."
            return self.render_confirmation(
                request, form, title="Run again", facts=facts, effect=effect, warnings=warning
            )
        if not reruns.request(code, iter([[run]]), **form.who())[0]:
            raise ValueError(f"Someone else has just asked for run {run.pk} to be run again.")
        return self.report(request, f"Run {run.pk} is requested again.", *warning)

    @acts
    def rerun_all_view(self, request: HttpRequest, pk: str) -> HttpResponse:
        self.require_permission(request, "run_job")
        job, form = self.job(request, pk), ReasonForm(request)
        if not (count := _count(job)):
            raise ValueError(f"{job.name} has no failed keys.")
        by_hand.check_not_paused(job.name)
        plans = reruns.plan(code := _code(job.name), _runs(read(_failed_keys(job)[:100])))
        blocked = [each for each in plans if each.obstacle]
        if not code or len(blocked) == count:
            raise ValueError(f"No failed key can be run again. {self._why(request, blocked)}")
        warnings, why = _why_it_will_wait(job.name), self._why(request, blocked)
        if not form.is_valid():
            facts = {
                "Job": cells.name(job.name),
                "Failed keys": f"{count:,}",
                "Ticks": "Each failed run's own, if it had one.",
                "Arguments": "For a stored schedule, those that it has now.",
            }
            effect = "A scheduler or a beat starts each of them again, once its lock is free."
            warnings += [f"Some will be left out. {why}"] if blocked else []
            return self.render_confirmation(
                request, form, title="Run all again", facts=facts, effect=effect, warnings=warnings
            )
        batches = InTime(reruns.failed_runs(job.name))
        asked, refused = reruns.request(code, iter(batches), **form.who())
        left = f"{refused:,} cannot be. {why or 'The list of failed keys says why.'}"
        done = f"Requested again: {counted(asked, 'failed key')}."
        return self.report(request, done, left if refused else "", batches.notice, *warnings)

    @acts
    def dismiss_view(self, request: HttpRequest, pk: str) -> HttpResponse:
        run = self._run(request, pk)
        return self._dismiss(request, "Dismiss", run.job, run, self._facts(request, run))

    @acts
    def dismiss_all_view(self, request: HttpRequest, pk: str) -> HttpResponse:
        self.require_permission(request, "run_job")
        job = self.job(request, pk)
        facts = {
            "Job": cells.name(job.name),
            "Failures": f"{counted(_count(job), 'failed key')}, and any dropped calls",
        }
        return self._dismiss(request, "Dismiss all", job.name, None, facts)

    def _dismiss(
        self, request: HttpRequest, title: str, job: str, run: Run | None, facts: dict[str, str]
    ) -> HttpResponse:
        form = SeenForm(request, seen=ledger.now_in_micros())
        if not form.is_valid():
            return self.render_confirmation(
                request, form, title=title, facts=facts, effect=_DISMISS
            )
        if count := reruns.dismiss(job, run, form.cleaned_data["seen"], **form.who()):
            return self.go_back(request, f"Dismissed {counted(count, 'failure')}.")
        text = "There was no such failure left to dismiss. Nothing was changed."
        return self.go_back(request, text, messages.WARNING)

    def default_back_url(self, request: HttpRequest) -> str:
        match = request.resolver_match
        is_of_a_run = match and str(match.url_name).endswith(("_rerun", "_dismiss"))
        if match and is_of_a_run and self.sees_runs(request):
            return self.url("run_change", match.args[0])
        return super().default_back_url(request)

    def _run(self, request: HttpRequest, pk: str) -> Run:
        self.require_permission(request, "run_job")
        self.require_ledger(request)
        return get_object_or_404(jobs.all_runs().defer("output"), pk=pk)

    def _facts(self, request: HttpRequest, run: Run) -> dict[str, str]:
        facts = {"Job": cells.name(run.job), "Run": f"{run.pk}, {run.status}"}
        if self.sees_runs(request):
            facts["Key"] = cells.name(run.key) if run.key not in ("", run.job) else ""
            facts["Schedule"] = run.schedule and cells.name(run.schedule)
            facts["Cause"] = cells.shorten(reason_of(run), 400)
        return facts

    def _why(self, request: HttpRequest, plans: list[reruns.Rerun]) -> str:
        if plans and not self.sees_runs(request):  # an obstacle may name a schedule
            return "Whoever may view runs can see why."
        return " ".join([*dict.fromkeys(each.obstacle for each in plans)][:3])


def subject(run: Run) -> str:
    """What tells a failed run from the others of its job."""
    name = run.schedule if run.key == run.job else run.key
    return cells.name(name, 80) if name else f"Run {run.pk}"


def _code(name: str) -> DeclaredJob | None:
    registry.autodiscover()
    return registry.declared_jobs().get(name)


def _why_it_will_wait(name: str) -> list[str]:
    job = next(iter(read(Job.objects.filter(name=name))), Job(name=name))
    obstacle = declarations(stored_of=name).get(name, Declaration()).obstacle(job)
    return [Wording(name)(obstacle)] if obstacle else []


def _failed_keys(job: Job) -> QuerySet[Failure]:
    return jobs.recent_failures(ledger.now()).filter(job=job.name).order_by("-at", "-run_id")


def _count(job: Job) -> int:
    totals = _failed_keys(job).order_by().values_list("job").annotate(number=Count("at"))
    return sum(number for _, number in read(totals))


def _runs(keys: list[Failure]) -> list[Run]:
    runs = Run.objects.filter(pk__in=[key.run_id for key in keys]).defer("output")
    by_id = {run.pk: run for run in read(runs)}
    return [by_id[key.run_id] for key in keys if key.run_id in by_id]
