"""The Django app."""

from importlib import import_module
from importlib.util import find_spec

from django.apps import AppConfig


class DistlockConfig(AppConfig):
    name = "django_distlock"
    verbose_name = "Distributed locks"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        import_module("django_distlock.checks")
        import_module("django_distlock.operations.schedules")  # it checks each `Schedule.save()`
        if find_spec("celery"):
            # Every process that sends tasks must stamp them, not only the workers.
            import_module("django_distlock.celery")
            import_module("django_distlock.tasks")
        import_module("django_distlock.third_party").install()
