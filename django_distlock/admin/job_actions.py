"""What the actions on a job share: their forms, their refusals and their time limit."""

import time
from collections.abc import Callable, Iterable, Iterator
from functools import wraps
from typing import Any, Generic, TypeVar

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404
from django.urls import URLPattern, re_path

from django_distlock.admin.base import ReadOnlyAdmin, needs_ledger
from django_distlock.errors import LockUnavailable
from django_distlock.models import Job
from django_distlock.operations.actions import LONGEST_REASON

T = TypeVar("T")
View = Callable[..., HttpResponse]

ID = "([0-9]{1,18})"
_SECONDS = 15  # well within a web server's usual limit for a request


class ReasonForm(forms.Form):
    reason = forms.CharField(
        max_length=LONGEST_REASON, required=False, help_text="Optional. Recorded with your name."
    )

    def __init__(self, request: HttpRequest, **initial: object) -> None:
        super().__init__(request.POST if request.method == "POST" else None, initial=initial)
        self._user = request.user

    def who(self) -> dict[str, str]:
        return {"actor": str(self._user.get_username()), "reason": self.cleaned_data["reason"]}


class SeenForm(ReasonForm):
    """It remembers how things stood when it was shown, so that it leaves alone what came later."""

    seen = forms.IntegerField(
        required=False, min_value=0, max_value=10**17, widget=forms.HiddenInput
    )

    def clean_seen(self) -> Any:
        return self.initial["seen"] if (seen := self.cleaned_data["seen"]) is None else seen


class InTime(Generic[T]):
    """As many items as a request has time for."""

    def __init__(self, items: Iterable[T]) -> None:
        self._items, self.notice = items, ""

    def __iter__(self) -> Iterator[T]:
        deadline = time.monotonic() + _SECONDS
        for number, item in enumerate(self._items):
            if number and time.monotonic() > deadline:
                self.notice = "There was no time for the rest. Repeat this to go on."
                return
            yield item


def acts(view: View) -> View:
    """Go back with the reason if an action is refused, or if its outcome is unknown."""

    @wraps(view)
    def guarded(self: ReadOnlyAdmin, request: HttpRequest, *args: str) -> HttpResponse:
        try:
            return view(self, request, *args)
        except ValueError as error:
            return self.go_back(request, f"Nothing was changed. {error}", messages.ERROR)
        except LockUnavailable as error:
            if request.method != "POST":
                raise
            return self.go_back(request, f"The action is not confirmed. {error}", messages.ERROR)

    return needs_ledger(guarded)


class JobViews(ReadOnlyAdmin):
    def route(self, pattern: str, view: View, name: str) -> URLPattern:
        guarded = self.admin_site.admin_view(view)
        return re_path(f"^{pattern}$", guarded, name=f"django_distlock_job_{name}")

    def job(self, request: HttpRequest, pk: str) -> Job:
        self.require_ledger(request)
        job: Job = get_object_or_404(self.get_queryset(request), pk=pk)
        return job

    def sees_runs(self, request: HttpRequest) -> bool:
        """Whether the user may see keys and reasons."""
        return self.has_permission(request, "view_run")

    def offer(self, request: HttpRequest, name: str, *args: object) -> str:
        """The address of an action that needs `run_job`. Empty for a user who lacks that."""
        may = self.has_permission(request, "run_job")
        return self.action_url(request, f"job_{name}", *args) if may else ""


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
