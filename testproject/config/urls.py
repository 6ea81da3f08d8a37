from django.contrib import admin
from django.contrib.staticfiles.views import serve
from django.urls import include, path
from django.views.generic import RedirectView

urlpatterns = [
    path("", RedirectView.as_view(url="admin/django_distlock/")),
    path("admin/", admin.site.urls),
    path("distlock/", include("django_distlock.urls")),
    # The demo has no web server in front of it, and runs without DEBUG.
    path("static/<path:path>", serve, {"insecure": True}),
]
