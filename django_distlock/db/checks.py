"""Whether a database can hold our tables."""

from django.apps import apps
from django.core import checks
from django.db import connections, router

from django_distlock.conf import SettingError
from django_distlock.db import compat
from django_distlock.db.sql import NOW


def check_supported(alias: str) -> str:
    if connections[alias].vendor not in NOW:
        problem = f"Database {alias!r} is of a kind that django-distlock does not support."
        raise SettingError("E007", problem, "Use PostgreSQL, MariaDB, MySQL or SQLite.")
    return alias


def check_routers(alias: str, setting: str) -> list[checks.CheckMessage]:
    # A second alias for one database, such as one that bypasses a pooler, is not migrated.
    name = compat.databases()[alias]["NAME"]
    twins = [other for other, each in compat.databases().items() if each["NAME"] == name]
    model = apps.get_model("django_distlock.Run")
    if any(router.allow_migrate_model(twin, model) for twin in twins):
        return []
    problem = f"{setting} is {alias!r}, but a router keeps our tables out of that database."
    hint = "Name a database in which allow_migrate() is true for django_distlock."
    return [checks.Warning(problem, hint, id="django_distlock.W005")]
