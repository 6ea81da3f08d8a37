"""A job reads its tick in its schedule's own zone."""

from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
import time_machine
from celery import Celery
from django.core.management import call_command

from django_distlock import current_run, signals, single_instance
from django_distlock.jobs.triggers import Trigger
from django_distlock.models import Run
from django_distlock.runs import deaths
from django_distlock.testing import in_memory

pytestmark = pytest.mark.stores("sqlite")
HOUR = timedelta(hours=1)


@pytest.fixture(autouse=True)
def _long_memory(settings):
    settings.DISTLOCK_RETENTION = "36500d"


def utc(text):
    return datetime.fromisoformat(f"{text}+00:00")


def ticks_seen(once_per, *fired_at):
    seen = []
    job = single_instance(name="job", once_per=once_per)(lambda: seen.append(current_run().tick))
    for each in fired_at:
        job._distlock_job.call(Trigger(utc(each)))
    return seen


@pytest.mark.parametrize(
    ("zone", "once_per", "fired_at", "expected"),
    [
        ("Asia/Tokyo", "0 3 * * *", "2025-03-13 18:00", "2025-03-14 03:00:00+09:00"),
        ("Europe/Berlin", "@monthly", "2025-01-05 00:00", "2025-01-01 00:00:00+01:00"),
        ("America/Denver", "0 22 * * *", "2025-01-02 05:00", "2025-01-01 22:00:00-07:00"),
        ("UTC", "CRON_TZ=Asia/Tokyo 0 3 * * *", "2025-03-13 18:00", "2025-03-14 03:00:00+09:00"),
        ("Asia/Tokyo", "1h", "2025-03-13 18:30", "2025-03-14 03:00:00+09:00"),
        ("America/Denver", "1d", "2025-01-02 17:00", "2025-01-02 00:00:00+00:00"),
    ],
)
def test_the_tick_is_the_stored_instant_in_the_schedules_zone(
    store, settings, zone, once_per, fired_at, expected
):
    settings.TIME_ZONE = zone
    [tick] = ticks_seen(once_per, fired_at)
    assert (str(tick), tick) == (expected, Run.objects.get().tick)


@pytest.mark.parametrize(
    ("once_per", "expected"),
    [
        ("0 3 * * *", "2025-03-13 03:00:00"),
        ("CRON_TZ=Europe/Berlin 0 3 * * *", "2025-03-13 03:00:00"),
        ("CRON_TZ=Asia/Tokyo 0 3 * * *", "2025-03-14 03:00:00+09:00"),
    ],
)
def test_without_use_tz_it_is_naive_unless_it_has_another_zone(store, settings, once_per, expected):
    settings.USE_TZ, settings.TIME_ZONE = False, "Europe/Berlin"
    assert list(map(str, ticks_seen(once_per, *["2025-03-13 18:00"] * 2))) == [expected]
    assert [run.status for run in Run.objects.order_by("pk")] == ["succeeded", "skipped"]


@pytest.mark.parametrize(("day", "hours"), [("03-30", [1, 3, 4]), ("10-26", [2, 2, 3])])
def test_hourly_ticks_stay_an_hour_apart_when_the_clocks_change(store, settings, day, hours):
    settings.TIME_ZONE = "Europe/Berlin"
    ticks = ticks_seen("@hourly", *(f"2025-{day} 0{hour}:00" for hour in range(3)))
    assert [tick.hour for tick in ticks] == hours
    assert ticks == [run.tick for run in Run.objects.order_by("pk")]
    assert [tick - HOUR for tick in ticks[1:]] == ticks[:-1]


def test_daily_ticks_stay_a_day_apart_when_the_clocks_change(store, settings):
    settings.TIME_ZONE = "Europe/Berlin"
    first, second = ticks_seen("@daily", "2025-03-30 12:00", "2025-03-31 12:00")
    assert (second - timedelta(days=1), first.tzinfo) == (first, ZoneInfo("Europe/Berlin"))


def test_a_daily_tick_in_the_repeated_hour_equals_the_stored_one(store, settings):
    settings.TIME_ZONE = "Europe/Berlin"
    [tick] = ticks_seen("30 2 * * *", "2025-10-26 12:00")
    assert (tick.hour, tick) == (2, Run.objects.get().tick)


def test_a_task_and_its_retry_and_receivers_see_the_same_tick(store, settings):
    settings.TIME_ZONE, seen = "Asia/Tokyo", []

    def note(run, **kwargs):
        seen.append(str(run.tick))

    for signal in (signals.run_started, signals.run_finished, signals.run_skipped):
        signal.connect(note)
    with Celery(set_as_current=False, fixups=[], broker="memory://") as app:

        @app.task(bind=True, shared=False)
        @single_instance(once_per="0 3 * * *")
        def report(self):
            note(current_run())
            if not self.request.retries:
                raise self.retry()

        for _ in range(2):
            report.apply(headers={"distlock_fired_at": "2025-03-13T18:00:00+00:00"})
    for signal in (signals.run_started, signals.run_finished, signals.run_skipped):
        signal.disconnect(note)
    assert seen == ["2025-03-14 03:00:00+09:00"] * 7  # two runs and a skip


def test_in_memory_gives_the_same_date(store, settings):
    settings.TIME_ZONE = "Asia/Tokyo"
    job = single_instance(name="job", schedule="0 3 * * *")(lambda: current_run().tick.date())
    with in_memory(), time_machine.travel(utc("2025-03-13 18:00").timestamp()):
        assert str(job()) == "2025-03-14"


@pytest.mark.parametrize(
    "typed",
    ["2025-03-14", "2025-03-14 23:00", "2025-03-14 03:00:00 JST", "2025-03-13 19:00:00 CET"],
)
def test_a_backfill_reads_and_names_the_tick_as_the_job_sees_it(store, settings, capsys, typed):
    settings.TIME_ZONE = "Europe/Berlin"
    _job = single_instance(name="job", schedule="CRON_TZ=Asia/Tokyo 0 3 * * *")(
        lambda: print(current_run().tick.date())
    )
    call_command("distlock", "run", "job", "--tick", typed)
    printed, said = capsys.readouterr().out.splitlines()
    assert printed == "2025-03-14"
    assert said.endswith("for the tick 2025-03-14 03:00:00 JST.")


def test_a_receiver_of_crashes_sees_the_same_date(store, settings):
    settings.TIME_ZONE, seen = "Asia/Tokyo", []
    job = single_instance(name="job", schedule="0 3 * * *")(lambda: None)
    job._distlock_job.call(Trigger(utc("2025-03-13 18:00")))

    def note(run, **kwargs):
        seen.append(str(run.tick.date()))

    signals.run_crashed.connect(note)
    deaths.report_crash(Run.objects.get(), None)
    signals.run_crashed.disconnect(note)
    assert seen == ["2025-03-14"]
