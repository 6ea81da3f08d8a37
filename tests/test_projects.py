"""Projects that are set up in other ways than ours."""

import json

import pytest
from django.core.checks import run_checks
from django.db import connections

from tests.admin.settings import ADMIN_SETTINGS
from tests.support.tour import OwnDatabase

MEMBERS = {
    **ADMIN_SETTINGS,
    "INSTALLED_APPS": [*ADMIN_SETTINGS["INSTALLED_APPS"], "tests.support.members"],
    "AUTH_USER_MODEL": "members.Member",
}
REPLICA = {"DATABASE_ROUTERS": ["tests.support.tour.Replica"]}
NAIVE = {"USE_TZ": False, "TIME_ZONE": "Asia/Tokyo"}
OWN_DATABASE = {
    "DATABASE_ROUTERS": ["tests.support.tour.OwnDatabase"],
    "DISTLOCK_DATABASE": "other",
    "SILENCED_SYSTEM_CHECKS": ["django_distlock.W009"],  # the tour has an atomic job
    "DISTLOCK": {"default": {"OPTIONS": {"DATABASE": "other"}}},
}


def tour(project, settings):
    project.configure(**settings)
    done = project.run("tests.support.tour", timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    ledger = json.loads(done.stdout.splitlines()[-1])
    assert ledger["runs"] == ["succeeded", "skipped", "succeeded"]
    assert ledger["fired"] == [True]
    return ledger


@pytest.mark.each_vendor
def test_with_a_replica_naive_times_and_no_admin(project):
    assert len(tour(project, REPLICA | NAIVE)["actors"]) == 1


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize(
    "settings",
    [
        REPLICA | NAIVE | {"DEFAULT_AUTO_FIELD": "django.db.models.AutoField"},
        OWN_DATABASE | {"DEFAULT_AUTO_FIELD": "django.db.models.SmallAutoField"},
    ],
    ids=["replica", "own-database"],
)
def test_with_the_admin_and_a_custom_user(project, settings):
    assert tour(project, MEMBERS | settings)["actors"][-1] == "ops@example.com"


@pytest.mark.stores("sqlite")
def test_a_router_that_leaves_us_without_tables_is_a_check(store, settings):
    def messages():  # W009 is about the atomic jobs that other test modules declare
        return [each for each in run_checks(tags=["distlock"]) if not each.id.endswith("W009")]

    settings.DATABASE_ROUTERS, settings.DISTLOCK_DATABASE = [OwnDatabase()], "other"
    [warning] = messages()
    assert warning.id == "django_distlock.W005"
    assert "DISTLOCK['default'] is 'default'" in warning.msg
    connections.settings["other"]["NAME"] = connections.settings["default"]["NAME"]
    assert messages() == []
