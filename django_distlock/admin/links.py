"""Addresses of other pages. Each is empty if the user may not see that page."""

from dataclasses import dataclass

from django.http import HttpRequest

from django_distlock.admin import cells
from django_distlock.admin.base import LedgerAdmin
from django_distlock.models import Run, Schedule
from django_distlock.operations.reading import read
from django_distlock.utils.text import digest


@dataclass
class Links:
    admin: LedgerAdmin
    request: HttpRequest

    def may(self, codename: str) -> bool:
        return self.admin.has_permission(self.request, codename)

    def to(self, model: str, pk: int | None) -> str:
        return self.admin.url(f"{model}_change", pk) if pk and self.may(f"view_{model}") else ""

    def to_list(self, model: str, **query: str) -> str:
        return self.admin.url(f"{model}_changelist", **query) if self.may(f"view_{model}") else ""

    def to_key(self, run: Run) -> str:
        return self.to_list("run", key=digest(run.job, run.key))

    def run(self, pk: int) -> str:
        return cells.link(self.to("run", pk), f"run {pk}")

    def schedule(self, name: str) -> str:
        if not (name and self.admin.may_view_schedules(self.request)):
            return name
        for pk in read(Schedule.objects.filter(name=name).values_list("pk", flat=True)):
            return cells.link(self.admin.url("schedule_change", pk), name)
        return f"{name} (removed)"
