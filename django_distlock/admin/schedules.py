"""The Schedules page. It is the only one that edits, and the only one that shows arguments."""

import json
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any

from django.contrib import admin
from django.contrib.admin.views.main import ChangeList
from django.core.exceptions import PermissionDenied
from django.db import connections, transaction
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils.decorators import method_decorator
from django.utils.html import format_html, format_html_join
from django.views.decorators.debug import sensitive_post_parameters

from django_distlock import conf
from django_distlock.admin import cells
from django_distlock.admin.base import LedgerAdmin, needs_ledger, refuse_nul
from django_distlock.admin.records import JobFilter
from django_distlock.admin.schedule_form import ScheduleForm
from django_distlock.db import orm
from django_distlock.jobs import registry
from django_distlock.jobs.arguments import misfit, why_it_takes_none
from django_distlock.models import Event, Schedule
from django_distlock.operations import actions, jobs, schedules
from django_distlock.operations.declared import live_schedulers
from django_distlock.operations.reading import check_readable
from django_distlock.runs import ledger


class StoredJobFilter(JobFilter):
    def values(self) -> Iterable[str]:
        return sorted(Schedule.objects.values_list("job", flat=True).distinct())


class ScheduleChangeList(ChangeList):
    def get_queryset(self, *args: Any, **kwargs: Any) -> QuerySet[Any]:
        return super().get_queryset(*args, **kwargs).defer("args", "kwargs")

    def get_results(self, request: HttpRequest) -> None:
        super().get_results(request)
        _note_times(self.result_list, 1)


class ScheduleAdmin(LedgerAdmin):
    form = ScheduleForm
    change_form_template = "admin/django_distlock/schedule.html"
    change_list_template = "admin/django_distlock/list.html"
    list_display = ["name", "job_name", "times", "next_time"]
    list_filter = ["enabled", StoredJobFilter]
    search_fields = ["name", "job"]
    search_help_text = "By name or job."
    ordering = ["name"]

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[ChangeList]:
        return ScheduleChangeList

    def get_fields(self, request: HttpRequest, obj: Any = None) -> list[Any]:
        upcoming = ["next_times"] if obj else []
        return ["name", "job", "when", "timezone", *upcoming, "args", "kwargs", "enabled"]

    def get_readonly_fields(self, request: HttpRequest, obj: Any = None) -> list[str]:
        return ["name", "next_times"] if obj else []

    def get_object(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        if schedule := super().get_object(request, *args, **kwargs):
            _note_times([schedule], 3)  # before a refused form writes on it
            schedule.links = self._links(request, schedule)
        return schedule

    def _links(self, request: HttpRequest, schedule: Schedule) -> list[tuple[str, str]]:
        job = self.url("job_changelist", q=schedule.job)  # which gives a new job its row
        for pk in jobs.all_jobs().filter(name=schedule.job).values_list("pk", flat=True):
            job = self.url("job_change", pk)
        runs = self.url("run_changelist", schedule=schedule.name)
        links = {"view_job": ("Job", job), "view_run": ("Runs", runs)}
        return [link for needed, link in links.items() if self.has_permission(request, needed)]

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        refuse_nul(request)
        view = partial(super().changelist_view, request)
        return self._serve(request, "view", view, {"title": "Schedules", **(extra_context or {})})

    @method_decorator(sensitive_post_parameters("args", "kwargs"))
    def changeform_view(
        self,
        request: HttpRequest,
        object_id: str | None = None,
        form_url: str = "",
        extra_context: Any = None,
    ) -> HttpResponse:
        view = partial(super().changeform_view, request, object_id, form_url)
        return self._serve(request, "view" if object_id else "add", view, extra_context)

    def delete_view(self, request: HttpRequest, object_id: str, extra_context: Any = None) -> Any:
        view = partial(super().delete_view, request, object_id)
        return self._serve(request, "delete", view, extra_context)

    def history_view(self, request: HttpRequest, object_id: str, extra_context: Any = None) -> Any:
        view = partial(super().history_view, request, object_id)
        return self._serve(request, "view", view, extra_context)

    @needs_ledger
    def _serve(self, request: HttpRequest, needs: str, view: Callable[..., Any], extra: Any) -> Any:
        """Call Django's view. A change and its event share a transaction on the ledger."""
        if not getattr(self, f"has_{needs}_permission")(request):
            raise PermissionDenied
        self.require_ledger(request)
        check_readable(Schedule, Event)
        registry.autodiscover()
        only_asks = "action" in request.POST and "post" not in request.POST  # "Are you sure?"
        using, writes = conf.ledger_database(), request.method == "POST" and not only_asks
        with transaction.atomic(using) if writes else nullcontext():
            if writes and connections[using].vendor == "sqlite":
                # It does not wait to turn a read into a write, so begin with a write.
                Schedule.objects.filter(pk=0).update(shape="")
            return view({**self.shared_context(request), **(extra or {})})

    def save_model(self, request: HttpRequest, obj: Schedule, form: Any, change: bool) -> None:
        obj.save()
        text = partial(json.dumps, sort_keys=True)  # which tells 1 from true
        fields = [n for n in form.fields if text(form.initial.get(n)) != text(getattr(obj, n))]
        if not change:
            detail = f"a schedule of {obj.job}: {obj.when} in {obj.timezone}"
            _record(request, Event.Kind.ADDED, obj, detail)
        elif fields:
            switch = f"enabled (switched {'on' if obj.enabled else 'off'})"
            detail = ", ".join(switch if name == "enabled" else name for name in fields)
            _record(request, Event.Kind.CHANGED, obj, f"the schedule's {detail}")

    def delete_model(self, request: HttpRequest, obj: Schedule) -> None:
        if schedules.remove(obj.name):
            _record(request, Event.Kind.REMOVED, obj, f"a schedule of {obj.job}")

    def delete_queryset(self, request: HttpRequest, queryset: QuerySet[Schedule]) -> None:
        for schedule in queryset:
            self.delete_model(request, schedule)

    @admin.display(description="job", ordering="job")
    def job_name(self, schedule: Schedule) -> str:
        return cells.dotted(schedule.job)

    @admin.display(description="when")
    def times(self, schedule: Schedule) -> str:
        return cells.with_note(cells.shorten(schedule.when, 80), schedule.timezone)

    @admin.display(description="next run", ordering="next_run")
    def next_time(self, schedule: Schedule) -> str:
        return self.next_times(schedule)

    def next_times(self, schedule: Schedule) -> str:
        return format_html("{}", vars(schedule)["upcoming"])


def _record(request: HttpRequest, kind: str, schedule: Schedule, detail: str) -> None:
    event = actions.new_event(kind, schedule.name, str(request.user.get_username()), "")
    event.job, event.detail, event.created_at = schedule.job, detail, orm.stored(ledger.now())
    event.save(using=conf.ledger_database())
    transaction.on_commit(partial(actions.log_event, event), conf.ledger_database())


def _note_times(rows: Iterable[Schedule], count: int) -> None:
    """Give each row its next times, or the reason why it has none."""
    declared, now = registry.declared_jobs(), ledger.now()
    elsewhere = {name for scheduler in live_schedulers() for name in scheduler.jobs}
    for row in rows:
        if job := declared.get(row.job):
            problem = why_it_takes_none(job) or misfit(job, row.shape)
        else:
            problem = "" if row.job in elsewhere else f"No job named {row.job!r} is declared."
        try:
            when = schedules.when_for(row.when, row.timezone)
        except ValueError as error:  # `update()` checks nothing
            problem = str(error)
        cell = "" if row.enabled else "Switched off"
        if not row.next_run:
            cell = "None. Its time has passed."
        elif problem:
            mark = '{}<div class="distlock-problem">No longer fits. {}</div>'
            cell = format_html(mark, cell, cells.shorten(problem, 300))
        elif row.enabled:
            times = [orm.loaded(row.next_run)]
            while when.ticks and len(times) < count:
                times.append(when.next_after(max(times[-1], now)))
            cell = format_html_join(" ", "<div>{}</div>", ([cells.at(t, when.zone)] for t in times))
        vars(row)["upcoming"] = cell
