"""The admin pages for runs and events, and their filters."""

from collections.abc import Iterable
from typing import Any

from django.contrib import admin
from django.contrib.admin.views.main import ChangeList
from django.db.models import Q, QuerySet
from django.http import HttpRequest
from django.utils.html import format_html

from django_distlock.admin import cells
from django_distlock.admin.base import ReadOnlyAdmin
from django_distlock.admin.changelist import KeysetChangeList
from django_distlock.models import Event, Run
from django_distlock.operations import jobs
from django_distlock.operations.locks import show_crashes
from django_distlock.utils.durations import brief
from django_distlock.utils.text import digest

SEARCHED = 20_000  # how many of the newest runs a search without an index reads


class _Filter(admin.SimpleListFilter):
    """A filter that finds its choices without scanning the whole table."""

    field: str

    def values(self) -> Iterable[str]:
        raise NotImplementedError

    def lookups(self, request: HttpRequest, model_admin: object) -> list[tuple[str, str]]:
        # Django ignores a filter without choices, so the chosen value is always one.
        values = dict.fromkeys([*self.values(), self.value()])
        return [(value, value) for value in values if value]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        return queryset.filter(self.matching(value)) if (value := self.value()) else queryset

    def matching(self, value: str) -> Q:
        return Q(**{self.field: value})


class JobFilter(_Filter):
    title = parameter_name = field = "job"

    def values(self) -> Iterable[str]:
        return jobs.all_jobs().values_list("name", flat=True)


class SubjectFilter(JobFilter):
    field = "subject"


class NodeFilter(_Filter):
    title = parameter_name = field = "node"

    def values(self) -> Iterable[str]:
        latest = jobs.all_runs().order_by("-started_at").values_list("node", flat=True)[:10_000]
        return sorted(set(latest))


class ActorNodeFilter(NodeFilter):
    def matching(self, value: str) -> Q:
        """Match events whose actor is that node (a switch), or a user on it (a command)."""
        return Q(actor__startswith=f"{value} (pid ") | Q(actor__endswith=f"@{value}")


class StatusFilter(_Filter):
    title = parameter_name = field = "status"

    def values(self) -> Iterable[str]:
        return Run.Status.values

    def matching(self, value: str) -> Q:
        if value not in (Run.Status.RUNNING, Run.Status.CRASHED):
            return Q(status=value)
        unfinished = jobs.all_runs().filter(running_under__gt="").defer("error")
        gone = Q(pk__in=[run.pk for run in show_crashes(unfinished)])
        return Q(status=value) | gone if value == Run.Status.CRASHED else Q(status=value) & ~gone


class _RecordAdmin(ReadOnlyAdmin):
    change_form_template = "admin/django_distlock/record.html"
    change_list_template = "admin/django_distlock/timeline.html"
    show_full_result_count = False
    sortable_by = ()

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[ChangeList]:
        return KeysetChangeList


class RunChangeList(KeysetChangeList):
    def get_results(self, request: HttpRequest) -> None:
        self.queryset = self.queryset.defer("error")
        super().get_results(request)
        show_crashes(self.result_list)

    def search_conditions(self) -> list[Q]:
        if not (term := self.query.strip()):
            return [Q()]
        names = list(jobs.all_jobs().values_list("name", flat=True))
        newest = self.queryset.order_by("-started_at").values_list("started_at", flat=True)
        text = Q(key__icontains=term) | Q(node__icontains=term) | Q(reason__icontains=term)
        for boundary in newest[SEARCHED - 1 : SEARCHED]:
            text &= Q(started_at__gte=boundary)
        named = Q(job__in=[name for name in names if term.lower() in name.lower()])
        keyed = Q(series__in=[digest(name, self.query) for name in names])
        return [Q(task_id=term), named, keyed, text]


class RunAdmin(_RecordAdmin):
    date_hierarchy = "started_at"
    list_display = ["started", "job_and_key", "outcome", "took", "node", "why"]
    list_filter = [StatusFilter, NodeFilter, JobFilter]
    search_fields = ["key", "node", "reason"]
    search_help_text = (
        "Finds a task id, part of a job's name or a started run's whole key at any age, and part "
        f"of a key, node or reason in the newest {SEARCHED:,} runs that the filters leave."
    )
    fieldsets = [
        (None, {"fields": ["job", "lock", "outcome", "reason", "traceback"]}),
        ("When", {"fields": ["for_tick", "started", "finished", "took"]}),
        ("Where", {"fields": ["node", "pid", "task_id", "retries", "token"]}),
    ]

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[ChangeList]:
        return RunChangeList

    def get_object(self, request: HttpRequest, object_id: str, from_field: Any = None) -> Any:
        run = super().get_object(request, object_id, from_field)
        show_crashes([run] if run else [])
        return run

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Run], search_term: str
    ) -> tuple[QuerySet[Run], bool]:
        return queryset, False  # RunChangeList searches

    def started(self, run: Run) -> str:
        return cells.time(run.started_at)

    def finished(self, run: Run) -> str:
        return cells.time(run.finished_at) or "-"

    @admin.display(description="tick")
    def for_tick(self, run: Run) -> str:
        return cells.time(run.tick) or "-"

    @admin.display(description="job")
    def job_and_key(self, run: Run) -> str:
        if run.key == run.job:
            return cells.dotted(run.job)
        return format_html("{}<br>{}", cells.dotted(run.job), cells.name(run.key, 80))

    @admin.display(description="key")
    def lock(self, run: Run) -> str:
        return cells.name(run.key)

    @admin.display(description="status")
    def outcome(self, run: Run) -> str:
        return cells.outcome(run.status)

    def took(self, run: Run) -> str:
        return brief(jobs.duration(run)) or "-"

    @admin.display(description="reason")
    def why(self, run: Run) -> str:
        return cells.shorten(run.reason, 100)

    def traceback(self, run: Run) -> str:
        return format_html('<pre class="distlock-error">{}</pre>', run.error) if run.error else "-"


class EventAdmin(_RecordAdmin):
    date_hierarchy = "created_at"
    list_display = ["when", "kind", "about", "actor", "what", "why"]
    list_filter = ["kind", ActorNodeFilter, SubjectFilter]
    search_fields = ["subject", "actor", "detail", "reason"]
    fields = ("when", "kind", "name", "detail", "actor", "reason")

    def when(self, event: Event) -> str:
        return cells.time(event.created_at)

    @admin.display(description="subject")
    def about(self, event: Event) -> str:
        return cells.name(event.subject, 80)

    @admin.display(description="subject")
    def name(self, event: Event) -> str:
        return cells.name(event.subject)

    @admin.display(description="detail")
    def what(self, event: Event) -> str:
        return cells.shorten(event.detail, 100)

    @admin.display(description="reason")
    def why(self, event: Event) -> str:
        return cells.shorten(event.reason, 100)
