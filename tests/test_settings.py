from datetime import timedelta

import pytest
from django.core.checks import run_checks
from django.core.exceptions import ImproperlyConfigured

from django_distlock import Lock, conf
from django_distlock.backends import get_backend


@pytest.mark.parametrize(
    ("name", "value", "check", "says"),
    [
        ("DISTLOCK", "redis", "E001", "not a dict"),
        ("DISTLOCK", {"main": {}}, "E001", "no 'default'"),
        ("DISTLOCK", {"default": {"OPTIONS": []}}, "E001", "not a dict"),
        ("DISTLOCK", {"default": {"BACKEND": "redis"}}, "E002", "cannot be imported"),
        ("DISTLOCK", {"default": {"BACKEND": "json.loads"}}, "E002", "not a lock backend"),
        ("DISTLOCK", {"default": {"LEESE": 5}}, "E003", "Did you mean 'LEASE'"),
        ("DISTLOCK", {"default": {"LEASE": 5, "lease": 6}}, "E003", "twice"),
        ("DISTLOCK", {"default": {"OPTIONS": {"DATABSE": "x"}}}, "E003", "'DATABASE'"),
        ("DISTLOCK", {"default": {"LEASE": "soon"}}, "E004", "must be seconds"),
        ("DISTLOCK", {"default": {"LEASE": 0}}, "E004", "between"),
        ("DISTLOCK_RETENTION", -1, "E004", "between"),
        ("DISTLOCK", {"default": {"OPTIONS": {"DATABASE": "othr"}}}, "E005", "mean 'other'"),
        ("DISTLOCK_DATABASE", "ledger", "E005", "not an alias in DATABASES"),
        ("DISTLOCK", {"default": {"PREFIX": ""}}, "E006", "characters"),
        ("DISTLOCK_NODE", ["a"], "E006", "must be text"),
        ("DISTLOCK_NODES", "a", "W001", "Did you mean 'DISTLOCK_NODE'"),
    ],
)
def test_each_mistake_is_a_check_that_needs_no_database(settings, name, value, check, says):
    setattr(settings, name, value)
    (message,) = run_checks(tags=["distlock"])
    assert message.id == f"django_distlock.{check}"
    assert says in str(message)
    assert message.hint


def test_settings_as_people_type_them(settings):
    settings.DISTLOCK = {"Default": {"lease ": " 45 ", "Options": {"database": " Other"}}}
    settings.DISTLOCK_NODE, settings.DISTLOCK_RETENTION = " web-1\n", "7d"
    assert run_checks(tags=["distlock"]) == []
    backend = get_backend()
    assert (backend.config.lease, backend.database.alias) == (45, "other")
    assert (conf.node(), conf.retention()) == ("web-1", timedelta(days=7).total_seconds())


def test_a_bad_setting_never_runs_unprotected(settings):
    settings.DISTLOCK = {"default": {"BACKEND": "nowhere.Backend"}}
    with pytest.raises(ImproperlyConfigured, match="cannot be imported"):
        Lock("a").acquire()
