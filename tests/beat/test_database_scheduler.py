"""django-celery-beat's entries, with two schedulers taking turns on a clock that the test sets."""

import json
from datetime import timedelta
from unittest import mock

import pytest
import time_machine
from django.apps import apps
from django.core.exceptions import ValidationError
from django.db import OperationalError
from django.db.backends.utils import CursorWrapper

from .turns import SECOND

pytestmark = pytest.mark.stores("postgres", "mariadb")


@pytest.fixture
def beats(periodic_tasks, turns):
    restart(turns)
    return turns


def restart(beats, count=2, **conf):
    from django_distlock.beat.database import DatabaseScheduler

    beats.schedulers = [DatabaseScheduler(beats.app(**conf)) for _ in range(count)]


def model(name):
    return apps.get_model("django_celery_beat", name)


def every(seconds):
    return model("IntervalSchedule").objects.create(every=seconds, period="seconds")


def add(**fields):
    return model("PeriodicTask").objects.create(name="entry", task="some.task", **fields)


def test_each_tick_is_sent_once_with_its_options_and_counted(beats):
    task = add(interval=every(2), args="[1]", headers=json.dumps({"a": "b"}), expire_seconds=60)
    messages = beats.run_until(7)

    assert beats.seconds(messages) == [2, 4, 6]
    first = messages[0]
    assert (first.payload[0], first.headers["a"]) == ([1], "b")
    assert first.headers["expires"]
    task.refresh_from_db()
    assert task.total_run_count == 3
    assert task.last_run_at.isoformat() == messages[-1].headers["distlock_fired_at"]


def test_an_edit_reaches_every_beat_even_from_a_slow_clock(beats):
    task = add(interval=every(2))
    assert beats.seconds(beats.run_until(3)) == [2]
    task.refresh_from_db()
    task.interval = every(5)
    task.save()
    model("PeriodicTasks").objects.update(last_update=beats.start - 180 * SECOND)
    assert beats.seconds(beats.run_until(13)) == [7, 12]
    task.delete()
    assert beats.run_until(20) == []


def test_an_entry_that_was_saved_on_a_fast_clock_keeps_ticking(beats):
    with time_machine.travel(beats.start + 6.5 * SECOND):
        add(interval=every(2))
    assert beats.seconds(beats.run_until(11)) == [2, 4, 6, 8, 10]


def test_an_entry_that_is_enabled_again_starts_afresh(beats):
    task = add(interval=every(5))
    assert beats.seconds(beats.run_until(6)) == [5]
    task.enabled = False
    task.save()
    assert beats.run_until(22) == []
    task.enabled = True
    with mock.patch("django.utils.timezone.now", return_value=beats.now):
        task.save()
    assert beats.seconds(beats.run_until(30)) == [28]


@pytest.mark.parametrize("at", [3, -86400], ids=["ahead", "overdue"])
def test_a_clocked_entry_fires_once(beats, at):
    clocked = model("ClockedSchedule").objects.create(clocked_time=beats.start + at * SECOND)
    task = add(clocked=clocked, one_off=True)
    assert beats.seconds(beats.run_until(6)) == [at]
    task.refresh_from_db()
    assert (task.enabled, task.total_run_count) == (False, 1)


def test_a_one_off_whose_beat_dies_after_publishing_is_counted_once(beats):
    task = add(interval=every(1), one_off=True)
    with mock.patch("django_distlock.scheduling.loop.Entry.task_id", side_effect=KeyError):
        assert beats.run_until(2) == []
    with mock.patch("django_distlock.scheduling.rows.clear_pending", side_effect=KeyError):
        assert beats.seconds(beats.run_until(4)) == [1]
    assert beats.run_until(12) == []
    task.refresh_from_db()
    assert (task.enabled, task.total_run_count) == (False, 1)


def test_a_one_off_whose_claim_was_never_cleared_can_be_used_again(beats):
    clocked = model("ClockedSchedule").objects.create(clocked_time=beats.start + SECOND)
    task = add(clocked=clocked, one_off=True)
    with mock.patch("django_distlock.scheduling.rows.clear_pending", side_effect=KeyError):
        assert beats.seconds(beats.run_until(2)) == [1]
    assert beats.run_until(10) == []
    task.refresh_from_db()
    task.clocked = model("ClockedSchedule").objects.create(clocked_time=beats.start + 15 * SECOND)
    task.enabled = True
    task.save()
    assert beats.seconds(beats.run_until(20)) == [15]


def test_start_time_and_expiry_bound_an_entry(beats):
    add(interval=every(2), start_time=beats.start + 5 * SECOND, expires=beats.start + 10 * SECOND)
    assert beats.seconds(beats.run_until(14)) == [5, 7, 9]


def test_a_crontab_is_read_in_its_own_time_zone_and_from_its_last_run(beats):
    hour = beats.start.replace(minute=0, second=0, microsecond=0)
    crontab = model("CrontabSchedule").objects.create(
        minute="0", hour=str((hour.hour + 9) % 24), timezone="Asia/Tokyo"
    )
    add(crontab=crontab, last_run_at=hour - timedelta(days=3))
    (message,) = beats.run_until(1)
    assert message.headers["distlock_fired_at"] == hour.isoformat()


def test_beat_schedule_is_installed_and_a_broken_entry_harms_no_other(beats):
    coded = {"coded": {"task": "other.task", "schedule": 3}}
    restart(beats, beat_schedule=coded)
    add(interval=every(1), kwargs="{not json")
    assert [m.headers["task"] for m in beats.run_until(4)] == ["other.task"]


@pytest.mark.parametrize(
    ("error", "logged"), [(ValidationError("taken"), False), (OperationalError("gone"), True)]
)
def test_beat_schedule_is_installed_despite_a_race_or_an_outage(beats, caplog, error, logged):
    restart(beats, 1, beat_schedule={"coded": {"task": "other.task", "schedule": 3}})
    tasks, errors = model("PeriodicTask"), [error]
    save = tasks.save

    def fail_once(*args, **kwargs):
        if errors:
            raise errors.pop()
        save(*args, **kwargs)

    with mock.patch.object(tasks, "save", fail_once):
        assert beats.run_until(5)
    assert ("Beat cannot store" in caplog.text) == logged


def test_an_idle_beat_with_many_entries_makes_few_queries(beats):
    tasks, interval = model("PeriodicTask"), every(3600)
    tasks.objects.bulk_create(tasks(name=n, task="t", interval=interval) for n in range(1000))
    scheduler = beats.schedulers[0]
    with mock.patch.object(
        CursorWrapper, "_execute", autospec=True, side_effect=CursorWrapper._execute
    ) as execute:
        scheduler.tick()
        assert execute.call_count < 20
        execute.reset_mock()
        scheduler.tick()
        assert 0 < execute.call_count <= 3


def test_the_schedule_is_a_mapping_before_it_is_first_read(beats):
    assert beats.schedulers[0].schedule == {}
