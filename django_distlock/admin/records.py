"""The admin pages for runs and events, and their filters."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from django.contrib import admin
from django.contrib.admin.views.main import ChangeList
from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils.html import format_html, format_html_join

from django_distlock.admin import cells
from django_distlock.admin.base import ReadOnlyAdmin, needs_ledger, refuse_nul
from django_distlock.admin.changelist import KeysetChangeList, has_words, search_words
from django_distlock.jobs.ticks import Cron, parse_once_per, parse_zone
from django_distlock.models import Event, Job, Run, Schedule
from django_distlock.operations import jobs
from django_distlock.operations.reading import check_readable, read
from django_distlock.operations.restarts import restarts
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
        return [(value, cells.dotted(value)) for value in values if value]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        return queryset.filter(self.matching(value)) if (value := self.value()) else queryset

    def matching(self, value: str) -> Q:
        # MySQL's = ignores case and trailing spaces, and its LIKE BINARY does not.
        lookups = ("exact", "startswith", "endswith")
        return Q(**{f"{self.field}__{lookup}": value for lookup in lookups})


class JobFilter(_Filter):
    title = parameter_name = field = "job"

    def values(self) -> Iterable[str]:
        return jobs.all_jobs().values_list("name", flat=True)


class SubjectFilter(JobFilter):
    field = "subject"

    def matching(self, value: str) -> Q:
        return super().matching(value) | Q(job=value)


class NodeFilter(_Filter):
    title = parameter_name = field = "node"

    def values(self) -> Iterable[str]:
        latest = jobs.all_runs().order_by("-started_at").values_list("node", flat=True)[:10_000]
        return sorted(set(latest))


class ActorNodeFilter(NodeFilter):
    def matching(self, value: str) -> Q:
        """Match a switch by that node, a command run on it, or a release of a lock that it held."""
        acted = Q(actor__startswith=f"{value} (pid ") | Q(actor__endswith=f"@{value}")
        return acted | Q(node=value)


class ScheduleFilter(_Filter):
    title = parameter_name = field = "schedule"

    def values(self) -> Iterable[str]:
        return ()  # there may be too many, so a schedule's page links here


class StatusFilter(_Filter):
    title = parameter_name = field = "status"

    def values(self) -> Iterable[str]:
        return Run.Status.values


class _RecordAdmin(ReadOnlyAdmin):
    change_form_template = "admin/django_distlock/record.html"
    change_list_template = "admin/django_distlock/timeline.html"
    show_full_result_count = False
    sortable_by = ()

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[ChangeList]:
        return KeysetChangeList

    @needs_ledger
    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        refuse_nul(request)
        title = str(self.opts.verbose_name_plural).capitalize()
        context = {"title": title, **self._context(request), **(extra_context or {})}
        return super().changelist_view(request, context)

    @needs_ledger
    def change_view(
        self, request: HttpRequest, object_id: str, form_url: str = "", extra_context: Any = None
    ) -> HttpResponse:
        context = {**self._context(request), **(extra_context or {})}
        return super().change_view(request, object_id, form_url, context)

    def _context(self, request: HttpRequest) -> dict[str, object]:
        self.require_view_permission(request)
        self.require_ledger(request)
        check_readable(Run, Event, Job)  # the filters of each page read the other tables too
        return self.shared_context(request)


class RunChangeList(KeysetChangeList):
    def get_results(self, request: HttpRequest) -> None:
        self.queryset = self.queryset.defer("error", "output")
        super().get_results(request)
        model_admin: Any = self.model_admin
        runs = self.result_list
        for run, result in zip(runs, results(model_admin, runs), strict=True):
            vars(run)["result"] = result

    def search_conditions(self) -> list[Q]:
        if not (words := search_words(self.query)):
            return [Q()]
        names = list(jobs.all_jobs().values_list("name", flat=True))
        text, partly_named = Q(), set()
        for word in words:
            named = [name for name in names if word.lower() in name.lower()]
            partly_named.update(named)
            in_text = Q(key__icontains=word) | Q(node__icontains=word) | Q(reason__icontains=word)
            text &= in_text | Q(job__in=named) | Q(task_id=word)
        conditions = [
            Q(task_id=self.query.strip()),
            Q(job__in=[name for name in names if has_words(self.query, name)]),
            Q(series__in=[digest(name, self.query) for name in names]),
            text & self._newest(Q()),
        ]
        if len(words) > 1:  # as in "nightly node-1": a rare job's runs may all be older
            conditions.append(text & self._newest(Q(job__in=partly_named)))
        return conditions

    def _newest(self, among: Q) -> Q:
        """Matches as many of these runs as a search without an index may read."""
        starts = self.queryset.filter(among).order_by("-started_at").values_list("started_at")
        for (boundary,) in starts[SEARCHED - 1 : SEARCHED]:
            return among & Q(started_at__gte=boundary)
        return among


def results(model_admin: ReadOnlyAdmin, runs: Sequence[Run]) -> list[str]:
    """A table's cell for each run: its outcome, duration and reason, and its restarts."""
    return [
        format_html(
            '{} <span class="quiet distlock-brief">{}</span> <div>{}</div> {}',
            cells.outcome(run),
            brief(jobs.duration(run)),
            cells.shorten(cells.in_zone(run.reason), 160),
            links,
        )
        for run, links in zip(runs, _restart_links(model_admin, runs), strict=True)
    ]


def _restart_links(model_admin: ReadOnlyAdmin, runs: Sequence[Run]) -> list[str]:
    """For each run, links to the run that it replaced and to the one that replaced it."""
    links = defaultdict(list)
    for earlier, later in restarts(runs):
        back, forth = f"Recovers the {earlier.status} run", "Started again"
        if earlier.status == Run.Status.RETRIED and vars(earlier)["raised"]:
            back, forth = "Retries the run that failed", "Retried"
        elif earlier.status == Run.Status.RETRIED:  # at a checkpoint
            back, forth = "Continues the run", "Continued"
        for run, text, other in (
            (later, f"{back} on {earlier.node}", earlier),
            (earlier, f"{forth} on {later.node}", later),
        ):
            links[run.pk].append((model_admin.url("run_change", other.pk), text))
    return [format_html_join(" ", '<div><a href="{}">{}</a></div>', links[run.pk]) for run in runs]


class RunAdmin(_RecordAdmin):
    date_hierarchy = "started_at"
    list_display = ["started", "job_and_key", "result", "where"]
    list_filter = [StatusFilter, NodeFilter, JobFilter, ScheduleFilter]
    search_fields = ["key", "node", "reason"]
    search_help_text = (
        "Every word must match. Part of a key, node or reason is looked for in the newest "
        f"{SEARCHED:,} runs that the filters leave."
    )
    fieldsets = [
        (
            None,
            {"fields": ["job_page", "lock", "outcome", "why", "restarts", "traceback", "printed"]},
        ),
        ("When", {"fields": ["for_tick", "started", "finished", "took"]}),
        ("Where", {"fields": ["node", "pid", "task_id", "retries", "token"]}),
    ]

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[ChangeList]:
        return RunChangeList

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Run], search_term: str
    ) -> tuple[QuerySet[Run], bool]:
        return queryset, False  # RunChangeList searches

    def get_fieldsets(self, request: HttpRequest, obj: Any = None) -> Any:
        first, (title, when), last = self.fieldsets
        if obj and obj.schedule:
            may_view = self.may_view_schedules(request)
            when = {"fields": ["schedule_page" if may_view else "schedule", *when["fields"]]}
        return [first, (title, when), last]

    @admin.display(description="schedule")
    def schedule_page(self, run: Run) -> str:
        for pk in read(Schedule.objects.filter(name=run.schedule).values_list("pk", flat=True)):
            return format_html('<a href="{}">{}</a>', self.url("schedule_change", pk), run.schedule)
        return f"{run.schedule} (removed)"

    def started(self, run: Run) -> str:
        return cells.time(run.started_at)

    def finished(self, run: Run) -> str:
        return cells.time(run.finished_at) or "-"

    @admin.display(description="tick")
    def for_tick(self, run: Run) -> str:
        line = jobs.all_jobs().filter(name=run.job).values_list("once_per", flat=True).first()
        with suppress(ValueError):  # this host may not know the zone
            ticks = parse_once_per(line) if line and not run.zone else None
            zone = ticks.zone if isinstance(ticks, Cron) else None
            if run.tick and (zone := parse_zone(run.zone, "zone") if run.zone else zone):
                return format_html("{} ({})", cells.at(run.tick, zone), zone)
        return cells.time(run.tick) or "-"

    @admin.display(description="job")
    def job_and_key(self, run: Run) -> str:
        return format_html("{} {}", cells.dotted(run.job), cells.key(run))

    @admin.display(description="job")
    def job_page(self, run: Run) -> str:
        for pk in jobs.all_jobs().filter(name=run.job).values_list("pk", flat=True):
            return format_html('<a href="{}">{}</a>', self.url("job_change", pk), run.job)
        return run.job

    @admin.display(description="status")
    def result(self, run: Run) -> str:
        return format_html("{}", vars(run)["result"])

    @admin.display(description="node")
    def where(self, run: Run) -> str:
        return run.node

    def restarts(self, run: Run) -> str:
        return _restart_links(self, [run])[0] or "-"

    @admin.display(description="key")
    def lock(self, run: Run) -> str:
        return cells.name(run.key)

    @admin.display(description="status")
    def outcome(self, run: Run) -> str:
        return cells.outcome(run)

    def took(self, run: Run) -> str:
        return brief(jobs.duration(run)) or "-"

    @admin.display(description="reason")
    def why(self, run: Run) -> str:
        return cells.in_zone(run.reason) or "-"

    def traceback(self, run: Run) -> str:
        return format_html('<pre class="distlock-error">{}</pre>', run.error) if run.error else "-"

    @admin.display(description="output")
    def printed(self, run: Run) -> str:
        return (
            format_html('<pre class="distlock-error">{}</pre>', run.output) if run.output else "-"
        )


class EventAdmin(_RecordAdmin):
    date_hierarchy = "created_at"
    list_display = ["when", "what", "who", "why"]
    list_filter = ["kind", ActorNodeFilter, SubjectFilter]
    search_fields = ["subject", "actor", "detail", "reason"]
    fields = ("when", "kind", "name", "detail", "actor", "reason")

    def when(self, event: Event) -> str:
        return cells.time(event.created_at)

    @admin.display(description="subject")
    def name(self, event: Event) -> str:
        return cells.name(event.subject)

    @admin.display(description="event")
    def what(self, event: Event) -> str:
        done = format_html("<strong>{}</strong> {}", event.kind, cells.name(event.subject, 80))
        return cells.with_note(done, cells.shorten(cells.in_zone(event.detail), 160))

    @admin.display(description="actor")
    def who(self, event: Event) -> str:
        return cells.shorten(event.actor, 100)

    @admin.display(description="reason")
    def why(self, event: Event) -> str:
        return cells.shorten(event.reason, 160)
