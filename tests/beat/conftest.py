from unittest import mock

import pytest
from django.apps import apps
from django.db import connection

from django_distlock.runs import ledger

from .turns import Turns


@pytest.fixture
def turns(store):
    turns = Turns()
    with mock.patch.object(ledger, "now", side_effect=lambda: turns.now):
        yield turns


@pytest.fixture
def periodic_tasks(store, settings):
    """Installs django-celery-beat."""
    settings.INSTALLED_APPS = [*settings.INSTALLED_APPS, "django_celery_beat"]
    store.empty()
    tasks = apps.get_model("django_celery_beat", "PeriodicTask").objects
    yield tasks
    with connection.cursor() as cursor:  # delete() would send signals for each row
        cursor.execute(f"DELETE FROM {tasks.model._meta.db_table}")
