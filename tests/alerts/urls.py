from django.urls import include, path

urlpatterns = [path("distlock/", include("django_distlock.urls"))]
