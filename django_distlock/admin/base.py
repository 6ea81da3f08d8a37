"""What the pages share: nothing is editable, and an action is a form with its own permission."""

from typing import TYPE_CHECKING, Any

from django import forms
from django.contrib import admin, messages
from django.core.exceptions import BadRequest, PermissionDenied
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import reverse
from django.utils.http import urlencode

from django_distlock import conf

if TYPE_CHECKING:
    ModelAdmin = admin.ModelAdmin[Any]
else:
    ModelAdmin = admin.ModelAdmin


class ReadOnlyAdmin(ModelAdmin):
    actions = None
    show_facets = admin.ShowFacets.NEVER

    class Media:
        css = {"all": ["django_distlock/admin.css"]}

    def get_queryset(self, request: HttpRequest) -> QuerySet[Any]:
        return super().get_queryset(request).using(conf.ledger_database())

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        if any("\0" in value for _, values in request.GET.lists() for value in values):
            raise BadRequest("A filter cannot contain NUL.")
        title = str(self.opts.verbose_name_plural).capitalize()
        return super().changelist_view(request, {"title": title, **(extra_context or {})})

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: object = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: object = None) -> bool:
        return False

    def has_permission(self, request: HttpRequest, codename: str) -> bool:
        user: Any = request.user
        return bool(user.has_perm(f"django_distlock.{codename}"))

    def require_permission(self, request: HttpRequest, codename: str) -> None:
        if not self.has_permission(request, codename):
            raise PermissionDenied

    def url(self, name: str, *args: object, **query: str) -> str:
        path = reverse(f"admin:django_distlock_{name}", args=args, current_app=self.admin_site.name)
        return f"{path}?{urlencode(query)}" if query else path

    def render_page(self, request: HttpRequest, template: str, **context: object) -> HttpResponse:
        request.current_app = self.admin_site.name
        context |= {**self.admin_site.each_context(request), "opts": self.opts, "media": self.media}
        return TemplateResponse(request, f"admin/django_distlock/{template}.html", context)

    def render_confirmation(
        self, request: HttpRequest, form: forms.Form, **context: object
    ) -> HttpResponse:
        return self.render_page(
            request, "confirm", form=form, back=self._list_url(request), **context
        )

    def back_to_list(
        self, request: HttpRequest, text: str, level: int = messages.SUCCESS
    ) -> HttpResponse:
        self.message_user(request, text, level)
        return HttpResponseRedirect(self._list_url(request))

    def _list_url(self, request: HttpRequest) -> str:
        if self.has_view_permission(request):
            return self.url(f"{self.opts.model_name}_changelist")
        return reverse("admin:index", current_app=self.admin_site.name)
