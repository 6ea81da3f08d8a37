"""Live locks, read from each backend, and their forced release."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from django import forms
from django.contrib import messages
from django.core.paginator import Paginator
from django.http import Http404, HttpRequest, HttpResponse
from django.urls import URLPattern, path
from django.utils.html import format_html_join

from django_distlock import conf
from django_distlock.admin import cells
from django_distlock.admin.base import ReadOnlyAdmin
from django_distlock.admin.changelist import has_words
from django_distlock.admin.links import Links
from django_distlock.backends.base import LockState
from django_distlock.errors import LockUnavailable
from django_distlock.models import Event, Job, Run
from django_distlock.operations.actions import LONGEST_REASON, force_release
from django_distlock.operations.locks import BackendStatus, backend_statuses, runs_holding
from django_distlock.operations.reading import read
from django_distlock.utils.durations import brief
from django_distlock.utils.text import digest

_CHANGED = "That run's locks have changed, or cannot be read, so nothing was released."
_GONE = "That claim no longer holds the lock, so nothing was released."
_REVOKED = "That claim is already revoked. The lock passes on within one lease."
_SWITCHING = "That alias is switching between its stores. Try again in a moment."


class ReleaseForm(forms.Form):
    reason = forms.CharField(max_length=LONGEST_REASON, help_text="Recorded with your name.")


@dataclass
class _Held:
    alias: str
    lock: LockState
    runs: list[Run] = field(default_factory=list)
    together: list[LockState] = field(default_factory=list)  # its run's locks that are not revoked

    @property
    def version(self) -> str:
        """Names the claims that are released together, so that no later one is among them."""
        return digest(*(lock.claim_id for lock in self.together))

    def matches(self, query: str) -> bool:
        processes = (f"{p} {p.task_id}" for p in (self.lock.holder, *self.lock.first_waiters))
        return has_words(query, self.lock.name, *processes, *(run.job for run in self.runs))


def _with_runs(status: BackendStatus) -> list[_Held]:
    """Raises LockUnavailable."""
    runs, by_run = runs_holding(status.alias, status.locks), defaultdict[int, list[LockState]](list)
    held = [_Held(status.alias, lock, runs.get(lock.claim_id, [])) for lock in status.locks]
    for each in held:
        if each.runs:
            each.together = by_run[each.runs[0].pk]
            each.together += [] if each.lock.revoked else [each.lock]
    return held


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
        query, run_id = request.GET.get("q", "").strip(), request.GET.get("run", "").strip()
        held = [_Held(status.alias, lock) for status in statuses for lock in status.locks]
        job_ids, lacks_runs = {}, bool(held)
        with suppress(LockUnavailable):  # the locks can be shown and released without the ledger
            self.require_ledger(request)
            held = [each for status in statuses for each in _with_runs(status)]
            names = {run.job for each in held for run in each.runs}
            job_ids = dict(read(Job.objects.filter(name__in=names).values_list("name", "pk")))
            lacks_runs = False
        if run_id:
            held = [each for each in held if run_id in (str(run.pk) for run in each.runs)]
        held = [each for each in held if each.matches(query)]
        held.sort(key=lambda each: each.lock.name.strip().lower() != query.lower())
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
            run_id=run_id,
            is_search=bool(query or run_id),
            lacks_runs=lacks_runs,
            rows=[self._row(each, Links(self, request), job_ids) for each in page],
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
        held = _Held(alias, lock)
        with suppress(LockUnavailable):
            held = next(each for each in _with_runs(status) if each.lock is lock)
        version = request.GET.get("all")
        if version and not (held.together and version == held.version):
            return self.go_back(request, _CHANGED, messages.WARNING)
        if lock.revoked and not version:
            return self.go_back(request, _REVOKED, messages.WARNING)
        locks = held.together if version else [lock]
        form = ReleaseForm(request.POST if request.method == "POST" else None)
        if form.is_valid():
            return self._release(request, alias, locks, form.cleaned_data["reason"])
        row = self._row(held, Links(self, request), {})
        kept = len(held.together) - len(locks)
        return self.render_confirmation(
            request,
            form,
            title="Release all" if version else "Force release",
            facts={
                "Locks" if version else "Lock": format_html_join(
                    " ", "<div>{}</div>", ([cells.name(each.name)] for each in locks)
                ),
                "Alias": alias,
                "Job": row.get("job"),
                "Run": row.get("run"),
                "Warning": kept > 0 and f"Its run keeps {kept} other lock(s) until its code ends.",
                "Holder": str(lock.holder),
                "Task id": lock.holder.task_id,
                "Held for": row["held_for"],
                "Waiters": not version and row["waiters"],
            },
            effect="This revokes only what is shown. The holder is told at its next renewal, "
            "but its code is not stopped. A lock passes on when it lets go or its lease ends.",
        )

    def _release(
        self, request: HttpRequest, alias: str, locks: list[LockState], reason: str
    ) -> HttpResponse:
        actor, events = str(request.user.get_username()), list[Event]()
        for lock in locks:
            try:
                event = force_release(alias, lock.name, lock.claim_id, actor=actor, reason=reason)
            except LockUnavailable as error:
                so_far = f"Revoked {len(events)} of {len(locks)} claims. " if events else ""
                text = f"{so_far}The release is not confirmed. {error}"
                return self.go_back(request, text, messages.ERROR)
            events += [event] if event else []
        if not events:
            return self.go_back(request, _GONE, messages.WARNING)
        done = f"Revoked the claim of {lock.holder} on {cells.shorten(events[0].subject, 100)!r}"
        done += f" and {len(events) - 1} more." if len(events) > 1 else "."
        if any(event.pk is None for event in events):
            return self.go_back(request, f"{done} Only the log records it.", messages.WARNING)
        return self.go_back(request, f"{done} A lock passes on within one lease.")

    def _row(self, held: _Held, links: Links, job_ids: dict[str, int]) -> dict[str, object]:
        lock, claim = held.lock, {"alias": held.alias, "claim": held.lock.claim_id}
        claim["back"] = links.request.get_full_path()
        key_url = links.to_key(held.runs[0]) if held.runs else ""
        row: dict[str, object] = {
            "lock": lock,
            "alias": held.alias,
            "name": cells.link(key_url, cells.name(lock.name, 200)),
            "holder": cells.process(lock.holder),
            "waiters": cells.waiters(lock),
            "held_for": brief(lock.held_for),
            "expires_in": brief(lock.expires_in),
            "release_url": self.url("livelock_release", **claim),
        }
        for run in held.runs[:1]:
            row["job"] = cells.link(links.to("job", job_ids.get(run.job)), cells.dotted(run.job))
            row["run"] = links.run(run.pk)
        if others := sum(each is not lock for each in held.together):
            row["others"] = others
            row["release_all_url"] = self.url("livelock_release", **claim, all=held.version)
        return row
