"""What the pages share: each says what is down, and each action has a permission."""

from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any

from django import forms
from django.contrib import admin, messages
from django.core.exceptions import BadRequest, PermissionDenied
from django.db import DatabaseError
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import reverse
from django.utils.http import url_has_allowed_host_and_scheme, urlencode

from django_distlock import conf
from django_distlock.admin import cells
from django_distlock.errors import LockUnavailable
from django_distlock.operations.reading import ledger_is_down
from django_distlock.operations.status import Status, current_status

if TYPE_CHECKING:
    ModelAdmin = admin.ModelAdmin[Any]
else:
    ModelAdmin = admin.ModelAdmin


def needs_ledger(view: Callable[..., HttpResponse]) -> Callable[..., HttpResponse]:
    """While the ledger is down, answer with a page that says so."""

    @wraps(view)
    def guarded(self: "LedgerAdmin", request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        try:
            return view(self, request, *args, **kwargs)
        except (DatabaseError, LockUnavailable) as error:
            status = self.status(request)
            status.ledger_error = status.ledger_error or ledger_is_down(error)
            title = str(self.opts.verbose_name_plural).capitalize()
            response = self.render_page(request, "unknown", title=title)
            response.status_code = 503
            return response

    return guarded


def refuse_nul(request: HttpRequest) -> None:
    if any("\0" in value for _, values in request.GET.lists() for value in values):
        raise BadRequest("A filter cannot contain NUL.")


class LedgerAdmin(ModelAdmin):
    show_facets = admin.ShowFacets.NEVER

    class Media:
        css = {"all": ["django_distlock/admin.css"]}

    def get_queryset(self, request: HttpRequest) -> QuerySet[Any]:
        return super().get_queryset(request).using(conf.ledger_database())

    def status(self, request: HttpRequest, **details: bool) -> Status:
        """Asked once for each request, so that a server that hangs is waited for once."""
        if "distlock_status" not in vars(request):
            vars(request)["distlock_status"] = current_status(**{"with_jobs": False, **details})
        status: Status = vars(request)["distlock_status"]
        return status

    def require_ledger(self, request: HttpRequest) -> None:
        if error := self.status(request).ledger_error:
            raise LockUnavailable(error)

    def shared_context(self, request: HttpRequest) -> dict[str, object]:
        status, outages = self.status(request), []
        for backend in status.backends:
            if text := status.backend_problems.get(backend.alias):
                heading = f"The lock backend {backend.alias!r} is down." if backend.error else ""
                outages.append(("error" if backend.error else "warning", heading, text))
            elif backend.switching:
                outages.append(("warning", "", f"The alias {backend.alias!r} is {backend.mode}."))
        outages += [("warning", "", text) for text in status.backend_warnings]
        if status.ledger_error:
            outages.append(("error", "", status.ledger_error))
        outages += [("error", "", text) for text in status.import_problems]
        return {"outages": outages, "zone": cells.zone()}

    def has_permission(self, request: HttpRequest, codename: str) -> bool:
        user: Any = request.user
        return bool(user.has_perm(f"django_distlock.{codename}"))

    def may_view_schedules(self, request: HttpRequest) -> bool:
        return any(self.has_permission(request, f"{may}_schedule") for may in ("view", "change"))

    def require_view_permission(self, request: HttpRequest) -> None:
        if not self.has_view_permission(request):
            raise PermissionDenied

    def require_permission(self, request: HttpRequest, codename: str) -> None:
        if not self.has_permission(request, codename):
            raise PermissionDenied

    def url(self, name: str, *args: object, **query: str) -> str:
        path = reverse(f"admin:django_distlock_{name}", args=args, current_app=self.admin_site.name)
        return f"{path}?{urlencode(query)}" if query else path

    def action_url(self, request: HttpRequest, name: str, *args: object) -> str:
        """The address of a form that returns to this page, with its search and its place."""
        return self.url(name, *args, back=request.get_full_path())

    def render_page(self, request: HttpRequest, template: str, **context: object) -> HttpResponse:
        request.current_app = self.admin_site.name
        context |= self.shared_context(request)
        context |= {**self.admin_site.each_context(request), "opts": self.opts, "media": self.media}
        apps: Any = context["available_apps"]
        context["may_list_app"] = any(app["app_label"] == self.opts.app_label for app in apps)
        return TemplateResponse(request, f"admin/django_distlock/{template}.html", context)

    def render_confirmation(
        self, request: HttpRequest, form: forms.Form, **context: object
    ) -> HttpResponse:
        list_url = self.has_view_permission(request) and self._list_url(request)
        urls = {"back": self.back_url(request), "list_url": list_url}
        return self.render_page(request, "confirm", form=form, **urls, **context)

    def go_back(
        self, request: HttpRequest, text: str, level: int = messages.SUCCESS
    ) -> HttpResponse:
        self.message_user(request, text, level)
        return HttpResponseRedirect(self.back_url(request))

    def report(self, request: HttpRequest, done: str, *warnings: str) -> HttpResponse:
        """Go back and say what was done, as a warning if any of `warnings` is not empty."""
        level = messages.WARNING if any(warnings) else messages.SUCCESS
        return self.go_back(request, " ".join(filter(None, [done, *warnings])), level)

    def back_url(self, request: HttpRequest) -> str:
        """Where an action's form returns to. That is never outside the admin."""
        back = request.GET.get("back", "")
        is_ours = back.startswith(reverse("admin:index", current_app=self.admin_site.name))
        if is_ours and back.isprintable() and url_has_allowed_host_and_scheme(back, None):
            return back
        return self.default_back_url(request)

    def default_back_url(self, request: HttpRequest) -> str:
        return self._list_url(request)

    def _list_url(self, request: HttpRequest) -> str:
        if self.has_view_permission(request):
            return self.url(f"{self.opts.model_name}_changelist")
        return reverse("admin:index", current_app=self.admin_site.name)


class ReadOnlyAdmin(LedgerAdmin):
    actions = None

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: object = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: object = None) -> bool:
        return False
