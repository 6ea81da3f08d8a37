"""Live locks, read from each backend, and their forced release."""

from typing import Any

from django import forms
from django.contrib import messages
from django.core.paginator import Paginator
from django.http import Http404, HttpRequest, HttpResponse
from django.urls import URLPattern, path

from django_distlock import conf
from django_distlock.admin import cells
from django_distlock.admin.base import ReadOnlyAdmin
from django_distlock.admin.changelist import has_words
from django_distlock.backends.base import LockState
from django_distlock.errors import LockUnavailable
from django_distlock.operations.actions import LONGEST_REASON, force_release
from django_distlock.operations.locks import backend_statuses
from django_distlock.utils.durations import brief

_GONE = "That claim no longer holds the lock, so nothing was released."
_REVOKED = "That claim is already revoked. The lock passes on within one lease."
_SWITCHING = "That alias is switching between its stores. Try again in a moment."


class ReleaseForm(forms.Form):
    reason = forms.CharField(max_length=LONGEST_REASON, help_text="Recorded with your name.")


class LiveLockAdmin(ReadOnlyAdmin):
    def get_urls(self) -> list[URLPattern]:
        view = self.admin_site.admin_view
        return [
            path("", view(self.changelist_view), name="django_distlock_livelock_changelist"),
            path("release/", view(self.release_view), name="django_distlock_livelock_release"),
        ]

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        self.require_permission(request, "view_livelock")
        statuses = self.status(request, with_locks=True).backends
        query = request.GET.get("q", "").strip()
        held = [
            (status.alias, lock)
            for status in statuses
            for lock in status.locks
            if has_words(query, lock.name, *_processes(lock))
        ]
        page = Paginator(held, self.list_per_page).get_page(request.GET.get("p"))
        return self.render_page(
            request,
            "locks",
            title="Live locks",
            statuses=statuses,
            problems=self.status(request).backend_problems,
            unread=[each.alias for each in statuses if each.error or each.switching],
            query=query,
            page=page,
            rows=[self._row(alias, lock) for alias, lock in page],
            may_release=self.has_permission(request, "release_livelock"),
        )

    def release_view(self, request: HttpRequest) -> HttpResponse:
        """The URL holds the claim's id, since a browser could alter a lock's name."""
        self.require_permission(request, "release_livelock")
        alias, claim = request.GET.get("alias", ""), request.GET.get("claim")
        if alias not in conf.aliases():
            raise Http404("DISTLOCK has no such alias.")
        [status] = backend_statuses(aliases=[alias])
        lock = next((lock for lock in status.locks if lock.claim_id == claim), None)
        if status.error:
            return self.go_back(request, f"Nothing was released. {status.error}", messages.ERROR)
        if lock is None:
            return self.go_back(
                request, _SWITCHING if status.switching else _GONE, messages.WARNING
            )
        if lock.revoked:
            return self.go_back(request, _REVOKED, messages.WARNING)
        form = ReleaseForm(request.POST if request.method == "POST" else None)
        if form.is_valid():
            return self._release(request, alias, lock, form.cleaned_data["reason"])
        row = self._row(alias, lock)
        return self.render_confirmation(
            request,
            form,
            title="Force release",
            facts={
                "Lock": cells.lock_name(lock.name),
                "Alias": alias,
                "Holder": str(lock.holder),
                "Task id": lock.holder.task_id,
                "Held for": row["held_for"],
                "Waiters": row["waiters"],
            },
            effect="This revokes only the claim shown. Its holder is told at its next renewal, "
            "but its code is not stopped. The lock passes on when it lets go or its lease ends.",
        )

    def _release(
        self, request: HttpRequest, alias: str, lock: LockState, reason: str
    ) -> HttpResponse:
        actor = str(request.user.get_username())
        try:
            event = force_release(alias, lock.name, lock.claim_id, actor=actor, reason=reason)
        except LockUnavailable as error:
            return self.go_back(request, f"The release is not confirmed. {error}", messages.ERROR)
        if event is None:
            return self.go_back(request, _GONE, messages.WARNING)
        done = f"Revoked the claim of {lock.holder} on {cells.shorten(lock.name, 100)!r}."
        if event.pk is None:
            return self.go_back(request, f"{done} Only the log records it.", messages.WARNING)
        return self.go_back(request, f"{done} The lock passes on within one lease.")

    def _row(self, alias: str, lock: LockState) -> dict[str, object]:
        return {
            "lock": lock,
            "alias": alias,
            "name": cells.lock_name(lock.name, 200),
            "holder": cells.process(lock.holder),
            "waiters": cells.waiters(lock),
            "held_for": brief(lock.held_for),
            "expires_in": brief(lock.expires_in),
            "release_url": self.url("livelock_release", alias=alias, claim=lock.claim_id),
        }


def _processes(lock: LockState) -> list[str]:
    return [f"{each} {each.task_id}" for each in (lock.holder, *lock.first_waiters)]
