"""Filters whose choices cost no scan of the runs."""

from collections.abc import Iterable
from typing import Any

from django.contrib.admin import SimpleListFilter
from django.db.models import Q, QuerySet
from django.http import HttpRequest

from django_distlock.models import Run
from django_distlock.operations.jobs import all_jobs, all_runs
from django_distlock.operations.locks import show_crashes


class _Filter(SimpleListFilter):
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
        return all_jobs().values_list("name", flat=True)


class SubjectFilter(JobFilter):
    field = "subject"


class NodeFilter(_Filter):
    title = parameter_name = field = "node"

    def values(self) -> Iterable[str]:
        latest = all_runs().order_by("-started_at").values_list("node", flat=True)[:10_000]
        return sorted(set(latest))


class ActorNodeFilter(NodeFilter):
    def matching(self, value: str) -> Q:
        """The node that made a switch, or on which the command was run."""
        return Q(actor__startswith=f"{value} (pid ") | Q(actor__endswith=f"@{value}")


class StatusFilter(_Filter):
    title = parameter_name = field = "status"

    def values(self) -> Iterable[str]:
        return Run.Status.values

    def matching(self, value: str) -> Q:
        if value not in (Run.Status.RUNNING, Run.Status.CRASHED):
            return Q(status=value)
        unfinished = all_runs().filter(running_under__gt="").defer("error")
        gone = Q(pk__in=[run.pk for run in show_crashes(unfinished)])
        return Q(status=value) | gone if value == Run.Status.CRASHED else Q(status=value) & ~gone
