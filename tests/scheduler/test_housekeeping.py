"""The pruning that nobody has asked for."""

import threading
from datetime import timedelta

import pytest
from django.db.models import F
from django.utils import timezone

from django_distlock.jobs.ticks import to_micros
from django_distlock.models import Call, Event, Guard, Housekeeping, Job, Run
from django_distlock.operations import pruning
from django_distlock.scheduler import housekeeping
from django_distlock.scheduler.duties import watch_in_background
from tests.support.waiting import wait_until


def ago(days):
    return timezone.now() - timedelta(days=days)


def add_records(name, days):
    at = ago(days)
    Job.objects.create(name=name)
    Run.objects.create(job=name, status="succeeded", started_at=at, finished_at=at)
    Event.objects.create(subject=name, created_at=at)
    Call.objects.create(id=name, state="done", fired_at=0, changed_at=to_micros(at))


def left(model, field):
    return set(model.objects.values_list(field, flat=True))


@pytest.fixture(autouse=True)
def _upgraded_long_ago(store, monkeypatch):
    Housekeeping.objects.update_or_create(id=1, defaults={"since": to_micros(ago(100))})
    monkeypatch.setattr(housekeeping, "_LEAST_PAUSE", 0)


@pytest.mark.each_vendor
def test_it_keeps_more_than_the_command_and_comes_once_an_hour(settings):
    settings.DISTLOCK_RETENTION = "1h"
    for name, days in {"earlier release": 101, "old": 2, "today": 0.9}.items():
        add_records(name, days)
    Job.objects.create(name="never called")
    Guard.objects.create(id="row lock")
    old = {"fired_at": 0, "changed_at": to_micros(ago(2))}
    Call.objects.create(id="expired", due_at=1, expires_at=1, **old)
    Call.objects.create(id="in a queue", handle="burst", **old)
    housekeeping.prune_if_due()
    kept = {"earlier release", "today"}
    assert left(Run, "job") == left(Event, "subject") == kept
    assert left(Job, "name") == kept | {"never called"}
    assert left(Call, "id") == kept | {"expired", "in a queue"}
    assert Guard.objects.exists()

    add_records("old", 2)
    housekeeping.prune_if_due()
    assert "old" in left(Run, "job")
    Housekeeping.objects.update(pruned_at=F("pruned_at") - 3600 * 10**6)
    housekeeping.prune_if_due()
    assert left(Run, "job") == kept


@pytest.mark.stores("sqlite")
def test_a_scheduler_prunes_and_its_stop_does_not_wait_for_that(monkeypatch):
    for name in "abc":
        add_records(name, 40)
    stopped, prune = threading.Event(), pruning.prune

    def slowly(since):
        for batch in prune(since):
            stopped.wait(60)
            yield batch

    monkeypatch.setattr(pruning, "prune", slowly)
    monkeypatch.setattr(pruning, "_BATCH", 1)
    monkeypatch.setattr(housekeeping, "FIRST_LOOK", 0)
    with watch_in_background():
        wait_until(lambda: Run.objects.count() == 2)
    stopped.set()
    wait_until(lambda: "distlock-pruning" not in [each.name for each in threading.enumerate()])
    assert Run.objects.count() == 2


@pytest.mark.stores("sqlite")
def test_a_failure_is_logged(settings, caplog):
    settings.DISTLOCK_RETENTION = "soon"
    housekeeping.prune_if_due()
    assert "Pruning failed" in caplog.text
    assert "DISTLOCK_RETENTION" in caplog.text
