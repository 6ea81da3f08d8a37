"""The monitoring views. Add ``path("distlock/", include("django_distlock.urls"))`` to your URLs."""

from django.urls import re_path

from django_distlock import views

app_name = "django_distlock"
# With or without a slash, since a probe does not follow APPEND_SLASH's redirect.
urlpatterns = [
    re_path(r"^health/?$", views.health, name="health"),
    re_path(r"^metrics/?$", views.metrics, name="metrics"),
]
