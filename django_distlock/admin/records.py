"""The admin pages for runs and events, and their filters."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from django.contrib import admin, messages
from django.contrib.admin.views.main import ChangeList
from django.core.exceptions import PermissionDenied
from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.html import format_html, format_html_join

from django_distlock.admin import cells
from django_distlock.admin.base import ReadOnlyAdmin, needs_ledger, refuse_nul
from django_distlock.admin.changelist import KeysetChangeList, has_words, search_words
from django_distlock.admin.links import Links
from django_distlock.jobs import registry
from django_distlock.jobs.ticks import Cron, parse_once_per, parse_zone
from django_distlock.models import Event, Job, Run
from django_distlock.operations import jobs, reruns
from django_distlock.operations.reading import check_readable, read
from django_distlock.operations.restarts import restarts
from django_distlock.operations.story import MOST_SHOWN, story_of
from django_distlock.utils.durations import brief
from django_distlock.utils.text import digest
from django_distlock.wording import reason_of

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
        latest = jobs.all_runs().order_by("-pk").values_list("node", flat=True)[:10_000]
        return sorted(set(latest))


class ScheduleFilter(_Filter):
    title = parameter_name = field = "schedule"

    def values(self) -> Iterable[str]:
        return ()  # there may be too many, so a schedule's page links here

    def matching(self, value: str) -> Q:
        return Q(**{self.field: value})


class KeyFilter(ScheduleFilter):
    title = parameter_name = "key"
    field = "series"

    def lookups(self, request: HttpRequest, model_admin: object) -> list[tuple[str, str]]:
        if not (series := self.value()):
            return []
        key = jobs.all_runs().filter(series=series).values_list("key", flat=True)[:1]
        return [(series, cells.name(key[0], 80) if key else "a key with no runs")]


class StatusFilter(_Filter):
    title = parameter_name = field = "status"

    def values(self) -> Iterable[str]:
        return Run.Status.values


class _RecordAdmin(ReadOnlyAdmin):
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
        if request.method == "POST":
            raise PermissionDenied
        self._context(request)
        if (record := self.get_object(request, object_id)) is None:
            gone = f"There is no such {self.opts.verbose_name}. It may have been pruned."
            return self.go_back(request, gone, messages.WARNING)
        context = self.page_of(record, Links(self, request)) | (extra_context or {})
        list_url = self.url(f"{self.opts.model_name}_changelist")
        title = f"{str(self.opts.verbose_name).capitalize()} {record.pk}"
        return self.render_page(
            request, "record", **{"title": title, "list_url": list_url} | context
        )

    def page_of(self, record: Any, links: Links) -> dict[str, Any]:
        raise NotImplementedError

    def history_view(self, request: HttpRequest, object_id: str, extra_context: Any = None) -> Any:
        """Nobody edits a record, so its page is all of its history."""
        return HttpResponseRedirect(self.url(f"{self.opts.model_name}_change", object_id))

    def delete_view(self, request: HttpRequest, object_id: str, extra_context: Any = None) -> Any:
        raise PermissionDenied  # Django would first read the ledger, which may be down

    def _context(self, request: HttpRequest) -> dict[str, object]:
        self.require_view_permission(request)
        self.require_ledger(request)
        check_readable(Run, Event, Job)  # the filters of each page read the other tables too
        return self.shared_context(request)


class RunChangeList(KeysetChangeList):
    searched_since: datetime | None = None  # if the search left older runs out

    def get_results(self, request: HttpRequest) -> None:
        self.names = list(jobs.all_jobs().values_list("name", flat=True)) if self.query else []
        self.queryset = self.queryset.defer("error", "output")
        super().get_results(request)
        model_admin: Any = self.model_admin
        runs = self.result_list
        for run, result in zip(runs, results(model_admin, runs), strict=True):
            vars(run)["result"] = result

    def exact_match(self) -> Q:
        keys = {self.query, self.query.strip(), " ".join(search_words(self.query))}
        series = [digest(name, key) for name in self.names for key in keys]
        return Q(series__in=series) if series and self.query.strip() else Q()

    def search_conditions(self) -> list[Q]:
        if not (words := search_words(self.query)):
            return [Q()]
        names, text, partly_named = self.names, Q(), set()
        for word in words:
            named = [name for name in names if word.lower() in name.lower()]
            partly_named.update(named)
            in_text = Q(key__icontains=word) | Q(node__icontains=word) | Q(reason__icontains=word)
            text &= in_text | Q(job__in=named) | Q(task_id=word)
        conditions = [
            Q(task_id=self.query.strip()),
            Q(job__in=[name for name in names if has_words(self.query, name)]),
            text & self._newest(Q()),
        ]
        if len(words) > 1:  # as in "nightly node-1": a rare job's runs may all be older
            conditions.append(text & self._newest(Q(job__in=partly_named)))
        return conditions

    def _newest(self, among: Q) -> Q:
        """Matches as many of these runs as a search without an index may read."""
        starts = self.queryset.filter(among).order_by("-started_at").values_list("started_at")
        edge = list(starts[SEARCHED - 1 : SEARCHED + 1])
        if len(edge) < 2:
            return among
        self.searched_since = self.searched_since or edge[0][0]
        return among & Q(started_at__gte=edge[0][0])

    def cut_short(self) -> str:
        return cells.time(self.searched_since)


def results(model_admin: ReadOnlyAdmin, runs: Sequence[Run]) -> list[str]:
    """A table's cell for each run: its outcome, duration and reason, and its restarts."""
    return [
        format_html(
            '{} <span class="quiet distlock-brief">{}</span> <div>{}</div> {}',
            cells.outcome(run),
            brief(jobs.duration(run)),
            cells.shorten(reason_of(run), 160),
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
    list_filter = [StatusFilter, NodeFilter, JobFilter, ScheduleFilter, KeyFilter]
    search_fields = ["key", "node", "reason"]
    search_help_text = "By job, key, node, reason or task id. Every word must match."

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[ChangeList]:
        return RunChangeList

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Run], search_term: str
    ) -> tuple[QuerySet[Run], bool]:
        return queryset, False  # RunChangeList searches

    def started(self, run: Run) -> str:
        return cells.time(run.started_at)

    @admin.display(description="job")
    def job_and_key(self, run: Run) -> str:
        url = self.url("run_changelist", key=digest(run.job, run.key))
        return format_html("{} {}", cells.dotted(run.job), cells.key(run, url))

    @admin.display(description="status")
    def result(self, run: Run) -> str:
        return format_html("{}", vars(run)["result"])

    @admin.display(description="node")
    def where(self, run: Run) -> str:
        return run.node

    def page_of(self, record: Run, links: Links) -> dict[str, Any]:
        run, story = record, story_of(record)
        job = next(iter(read(Job.objects.filter(name=run.job))), None)
        releases = [each for each in story.events if each.kind == Event.Kind.RELEASED]
        releases.sort(key=lambda each: each.run_id == run.pk)
        release = releases[-1].pk if releases else None
        key = run.key and cells.name(run.key, len(run.key))
        facts = {
            "Job": cells.link(links.to("job", job.pk if job else None), cells.dotted(run.job)),
            "Status": cells.outcome(run),
            "Reason": reason_of(run),
            "Released by": run.released_by
            and cells.link(links.to("event", release), run.released_by),
            "Key": key and cells.link(links.to_key(run), key),
            "Repeats": story.original and links.run(story.original.pk),
            "Schedule": links.schedule(run.schedule),
            "Tick": _tick(run, job),
            "Started": cells.time(run.started_at),
            "Found dead" if run.found_dead else "Finished": cells.time(run.finished_at),
            "Took": brief(jobs.duration(run)),
            "Node": f"{run.node} (pid {run.pid})" if run.pid else run.node,
            "Task id": run.task_id,
            "Retries": run.retries,
            "Token": run.token,
        }
        buttons, obstacle = {}, _obstacle(run, job)
        if links.may("run_job") and reruns.has_failed(run) and not obstacle:
            buttons["Run again"] = self.url("job_rerun", run.pk)
        if links.may("run_job") and story.needs_attention:
            buttons["Dismiss"] = self.url("job_dismiss", run.pk)
        if not run.finished_at:
            buttons["Its live locks"] = links.to_list("livelock", run=str(run.pk))
        buttons["Its key's runs"] = run.key and links.to_key(run)
        buttons["Its job's events"] = links.to_list("event", job=run.job)
        starts = story.starts if story.starts != [run] else []
        tables = {"Starts of its call": starts, "Repeats by hand": story.repeats}
        return {
            "run": run,
            "facts": facts,
            "buttons": buttons,
            "obstacle": obstacle,
            "is_silent": story.is_silent,
            "texts": {"Traceback": run.error, "Output": run.output},
            "most": MOST_SHOWN,
            "tables": {title: self._rows(runs, links) for title, runs in tables.items() if runs},
            "events": [
                (
                    cells.link(links.to("event", each.pk), cells.time(each.created_at)),
                    _what(each),
                    each,
                )
                for each in story.events
                if links.may("view_event")
            ],
        }

    def _rows(self, runs: list[Run], links: Links) -> list[tuple[Run, str, str]]:
        times = (cells.link(links.to("run", run.pk), cells.time(run.started_at)) for run in runs)
        return list(zip(runs, times, results(self, runs), strict=True))


def _tick(run: Run, job: Job | None) -> str:
    with suppress(ValueError):  # this host may not know the zone
        ticks = parse_once_per(job.once_per) if job and job.once_per and not run.zone else None
        zone = ticks.zone if isinstance(ticks, Cron) else None
        if run.tick and (zone := parse_zone(run.zone, "zone") if run.zone else zone):
            return format_html("{} ({})", cells.at(run.tick, zone), zone)
    return cells.time(run.tick)


def _what(event: Event) -> str:
    done = format_html("<strong>{}</strong> {}", event.kind, cells.name(event.subject, 80))
    return cells.with_note(done, cells.shorten(event.detail, 160))


def _obstacle(run: Run, job: Job | None) -> str:
    """Why a run that has failed cannot be run again."""
    if not reruns.has_failed(run):
        return ""
    registry.autodiscover()
    [plan] = reruns.plan(registry.declared_jobs().get(run.job), [run])
    return plan.obstacle or ("Its job is paused." if job and job.paused else "")


class EventAdmin(_RecordAdmin):
    date_hierarchy = "created_at"
    list_display = ["when", "what", "who", "why"]
    list_filter = ["kind", NodeFilter, SubjectFilter]
    search_fields = ["subject", "actor", "detail", "reason"]

    def page_of(self, record: Event, links: Links) -> dict[str, Any]:
        facts = {
            "When": cells.time(record.created_at),
            "Kind": record.kind,
            "Subject": cells.name(record.subject),
            "Detail": record.detail,
            "Run": record.run_id and links.run(record.run_id),
            "Actor": record.actor,
            "Reason": record.reason,
        }
        return {"facts": facts}

    def when(self, event: Event) -> str:
        return cells.time(event.created_at)

    @admin.display(description="event")
    def what(self, event: Event) -> str:
        return _what(event)

    @admin.display(description="actor")
    def who(self, event: Event) -> str:
        return cells.shorten(event.actor, 100)

    @admin.display(description="reason")
    def why(self, event: Event) -> str:
        return cells.shorten(event.reason, 160)
