"""`operator()` is a client logged in as a superuser; `operator("view_run")` has only that."""

import itertools
from weakref import WeakValueDictionary

import pytest
from django.contrib.auth import get_user_model
from django.core.management import call_command
from django.test import Client, override_settings

from django_distlock.jobs import registry

from .settings import ADMIN_SETTINGS


@pytest.fixture
def admin_site(store):
    with override_settings(**ADMIN_SETTINGS):
        call_command("migrate", run_syncdb=True, verbosity=0)
        get_user_model().objects.all().delete()
        yield


@pytest.fixture
def operator(admin_site):
    from django.contrib.auth.models import Permission, User

    numbers = itertools.count(1)

    def log_in(*codenames, **options):
        name = f"operator-{next(numbers)}"
        user = User.objects.create(
            username=name, email=f"{name}@example.com", is_staff=True, is_superuser=not codenames
        )
        user.user_permissions.set([Permission.objects.get(codename=each) for each in codenames])
        client = Client(**options)
        client.force_login(user)
        return client

    return log_in


@pytest.fixture(autouse=True)
def _own_jobs(monkeypatch):
    """Hide the jobs that test modules declare as they are imported."""
    monkeypatch.setattr(registry, "_declared", WeakValueDictionary())
