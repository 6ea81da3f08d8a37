"""A job's waiting calls: why each waits, and Cancel."""

from django.contrib import messages
from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern

from django_distlock.admin import cells
from django_distlock.admin.job_actions import ID, InTime, JobViews, SeenForm, acts, counted
from django_distlock.jobs.ticks import from_micros
from django_distlock.models import Call
from django_distlock.operations import waiting
from django_distlock.operations.findings import Finding
from django_distlock.operations.jobs import JobSummary
from django_distlock.operations.reading import read
from django_distlock.operations.waiting import WAITING, Wait
from django_distlock.runs import ledger
from django_distlock.wording import Wording

_PER_PAGE = 20
_EFFECT = "What is cancelled never starts, and is recorded as a skip. A run under way goes on."
_WHY = {
    Wait.PAUSED: "The job is paused.",
    Wait.RETRY: "Its last run failed, and it waits for its retry.",
    Wait.PUT_OFF: "It could not start at its last try.",
    Wait.SENT: "It was started or sent, but no run has begun. It may be waiting for its lock.",
    Wait.CRON_LINE: "It waits for a copy of its cron line.",
    Wait.ITS_TURN: "Nobody has started it yet.",
}
# For these, the stored time would promise a try that nobody makes.
_WHEN = {
    Wait.PAUSED: "after Resume",
    Wait.OBSTACLE: "once a scheduler or a beat can",
    Wait.CRON_LINE: "when a copy takes it",
}


class WaitingViews(JobViews):
    def waiting_urls(self) -> list[URLPattern]:
        return [
            self.route(f"{ID}/waiting/cancel/", self.cancel_view, "cancel_all"),
            self.route(f"{ID}/waiting/([0-9a-f]{{1,40}})/cancel/", self.cancel_view, "cancel"),
        ]

    def waiting_context(self, request: HttpRequest, summary: JobSummary) -> dict[str, object]:
        """For waiting.html."""
        job, sees_runs, now = summary.job, self.sees_runs(request), ledger.now_in_micros()
        page = Paginator(range(summary.waiting), _PER_PAGE).get_page(request.GET.get("p"))
        calls = WAITING.filter(job=job.name).order_by("due_at", "pk")
        obstacle, rows = summary.declared.obstacle(job), []
        for call in read(calls[(page.number - 1) * _PER_PAGE : page.number * _PER_PAGE]):
            wait = waiting.why_it_waits(call, job, obstacle)
            rows.append(
                self._call_facts(request, call)
                | {
                    "why": _why(call, wait, obstacle, sees_runs),
                    "next": _WHEN.get(wait) or _next_try(call, now),
                    "cancel": self.offer(request, "cancel", job.pk, call.pk),
                }
            )
        return {
            "count": counted(summary.waiting, "waiting call"),
            "rows": rows,
            "page": page,
            "cancel": self.offer(request, "cancel_all", job.pk),
        }

    @acts
    def cancel_view(self, request: HttpRequest, pk: str, call_id: str = "") -> HttpResponse:
        self.require_permission(request, "run_job")
        job = self.job(request, pk)
        calls = WAITING.filter(job=job.name, **({"pk": call_id} if call_id else {}))
        number = waiting.tally(calls)
        form, cancelled = SeenForm(request, seen=ledger.now_in_micros()), 0
        if number and not form.is_valid():
            facts = {"Job": cells.name(job.name), "Waiting calls": "" if call_id else f"{number:,}"}
            for call in read(calls) if call_id else ():
                facts |= {k.capitalize(): v for k, v in self._call_facts(request, call).items()}
            title = "Cancel the call" if call_id else "Cancel all waiting calls"
            return self.render_confirmation(request, form, title=title, facts=facts, effect=_EFFECT)
        if number:
            shown = calls if call_id else calls.filter(changed_at__lte=form.cleaned_data["seen"])
            chosen = InTime(waiting.each_of(shown))
            cancelled = waiting.cancel(job, chosen, **form.who())
        left = f"{number - cancelled:,} came or changed after the form was opened, and were left."
        if not cancelled:
            text = left if number else "No such call waits any longer. Nothing was changed."
            return self.go_back(request, text, messages.WARNING)
        done = f"Cancelled {counted(cancelled, 'waiting call')}."
        return self.report(request, done, chosen.notice or (left if number > cancelled else ""))

    def _call_facts(self, request: HttpRequest, call: Call) -> dict[str, str]:
        name = call.schedule if call.key in ("", call.job) else call.key
        return {
            "called": cells.time(from_micros(call.fired_at)),
            "key": cells.name(name, 80) if name and self.sees_runs(request) else "",
            "kind": "retry" if call.awaits_retry else "recovery" if call.has_begun else call.kind,
        }


def _why(call: Call, wait: Wait, obstacle: Finding | None, sees_runs: bool) -> str:
    last = call.reason if sees_runs else ""
    if obstacle and wait is Wait.OBSTACLE:
        return f"{Wording(None, cells.zone(), sees_runs)(obstacle)} {last}"
    return last if last and wait is Wait.PUT_OFF else _WHY[wait]


def _next_try(call: Call, now: int) -> str:
    if (at := waiting.next_try(call)) is None:
        return "when its queue delivers it"
    return cells.time(from_micros(at)) if at > now else "as soon as it can start"
