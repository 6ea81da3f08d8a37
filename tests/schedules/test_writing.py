"""The ways to write a stored schedule, and what they refuse."""

from datetime import date, datetime, timedelta
from functools import partial
from zoneinfo import ZoneInfo

import pytest
from django.core.management import call_command
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext

from django_distlock import add_schedule, remove_schedule, single_instance
from django_distlock.models import Schedule
from tests.schedules.conftest import DAY, HOUR, NOON


def names():
    return sorted(Schedule.objects.values_list("name", flat=True))


@pytest.mark.each_vendor
@pytest.mark.parametrize("alias", ["default", "other"])
def test_it_commits_or_rolls_back_with_the_caller(store, report, alias):
    add_schedule("old", report, "1h", args=[1])
    for rolls_back, expected in [(True, ["old"]), (False, ["new"])]:
        with transaction.atomic(alias):
            add_schedule("new", report, "1h", args=[1])
            assert remove_schedule("old")
            transaction.set_rollback(rolls_back, alias)
        assert names() == expected
    assert not remove_schedule("old")


@pytest.mark.each_vendor
def test_the_same_values_write_nothing_and_names_are_exact(ledger_clock, report):
    values = {"args": ("Zoë 😀",), "kwargs": {"note": {"b": 1.5, "a": [None]}}}
    first = add_schedule("é'a", report, "0 8 * * *", **values)
    ledger_clock.now += 2 * DAY
    with CaptureQueriesContext(connection) as queries:
        again = add_schedule("é'a", report, "0 8 * * *", **values)
    assert (again.pk, again.next_run) == (first.pk, first.next_run)
    assert not [each for each in queries if each["sql"].startswith(("INSERT", "UPDATE"))]
    add_schedule("É'A", report, "0 8 * * *", **values)
    assert len(names()) == 2


@pytest.mark.parametrize(
    "typed",
    [
        {"name": " a ", "job": " Report "},
        {"when": " 0  8 * * * ", "timezone": " asia/tokyo "},
        {"timezone": ZoneInfo("Asia/Tokyo"), "args": (1,)},
        {"when": "CRON_TZ=Asia/Tokyo 0 8 * * *", "timezone": None},
    ],
)
def test_what_users_type_works_like_the_clean_form(clock, report, typed):
    clean = {"name": "a", "job": report, "when": "0 8 * * *", "timezone": "Asia/Tokyo", "args": [1]}
    add_schedule(**clean | typed)
    found = Schedule.objects.values_list("name", "job", "timezone", "args", "next_run").get()
    assert found == ("a", "report", "Asia/Tokyo", [1], NOON + 11 * HOUR)


@pytest.mark.parametrize("when", [3600, "3600", "1h", timedelta(hours=1), "@hourly"])
def test_each_way_to_write_an_hour(clock, report, when):
    assert add_schedule("a", report, when, args=[1]).next_run == NOON + HOUR


def nested(depth):
    return [nested(depth - 1)] if depth else []


BAD_INPUT = [
    ({"name": " "}, "name must have 1 to 255"),
    ({"name": "a" * 256}, "name must have 1 to 255"),
    ({"name": 42}, "name must be text"),
    ({"name": "a\0"}, "NUL"),
    ({"job": "reprot"}, "No job named 'reprot'.*report"),
    ({"job": "os.getcwd"}, "No job named"),
    ({"job": print}, "print is not a job"),
    ({"job": "ticking"}, "has its own once_per="),
    ({"job": "unrecorded"}, "audit=False"),
    ({"timezone": "Europe/Berln"}, "not a time zone.*Europe/Berlin"),
    ({"timezone": "Europe"}, "not a time zone"),
    ({"when": "CRON_TZ=Asia/Tokyo 0 8 * * *", "timezone": "UTC"}, "Leave one of them out"),
    ({"when": datetime(2030, 1, 1)}, "naive"),
    ({"when": date(2030, 1, 1)}, "when"),
    ({"when": None}, "when"),
    ({"when": True}, "when"),
    ({"when": ""}, "when"),
    ({"when": -5}, "when"),
    ({"when": 0.5}, "at least a second"),
    ({"when": timedelta.max}, "when"),
    ({"when": "0 0 30 2 *"}, "not a valid cron line"),
    ({"when": "2030-01-31"}, "write it as"),
    ({"when": "2030-01-31 08:00"}, "give a timezone"),
    ({"when": "2030-03-31 02:30", "timezone": "Europe/Berlin"}, "does not exist"),
    ({"when": "2030-10-27 02:30", "timezone": "Europe/Berlin"}, "twice"),
    ({"when": NOON.replace(year=9999)}, "its year"),
    ({"args": "secret"}, "args must be a list"),
    ({"kwargs": ["secret"]}, "kwargs must be a dict"),
    ({"args": [NOON]}, "not JSON"),
    ({"args": [float("nan")]}, "not JSON"),
    ({"args": [{1: "secret"}]}, "keys of a dict"),
    ({"args": ["secret\0"]}, "NUL"),
    ({"args": [1, nested(30)]}, "nested"),
    ({"args": [1, "secret" * 200_000]}, "too large"),
    ({"args": []}, "do not fit report.*customer"),
    ({"kwargs": {"colour": "secret"}}, "do not fit report.*colour"),
]


@pytest.mark.parametrize(("given", "why"), BAD_INPUT, ids=[why for _, why in BAD_INPUT])
def test_bad_input_is_refused_with_the_cause(db, report, given, why):
    _declared = [
        single_instance(name="ticking", once_per="1h")(lambda customer: None),
        single_instance(name="unrecorded", audit=False)(lambda customer: None),
    ]
    values = {"name": "a", "job": report, "when": "1h", "args": [1]} | given
    for write in (add_schedule, Schedule.objects.create):
        with transaction.atomic(), pytest.raises((TypeError, ValueError), match=why) as refusal:
            write(**values)
        assert "secret" not in str(refusal.value)
    assert names() == []


def test_a_partial_is_refused_since_its_arguments_would_be_lost(db, report):
    with pytest.raises(TypeError, match="partial"):
        add_schedule("a", partial(report, note="urgent"), "1h", args=[1])


def test_save_plans_only_with_the_fields_that_it_writes(clock, report):
    stale = add_schedule("a", report, NOON + DAY, args=[1])
    add_schedule("a", report, "0 22 * * *", args=[1], timezone="Asia/Tokyo")
    stale.args = [2]
    stale.save(update_fields=["args"])
    found = Schedule.objects.values_list("when", "timezone", "args", "next_run").get()
    assert found == ("0 22 * * *", "Asia/Tokyo", [2], NOON + HOUR)


def test_each_way_to_save_moves_next_run(clock, report):
    schedule = add_schedule("a", report, "1h", args=[1])
    schedule.when = "0 14 * * *"
    schedule.save(update_fields=["when"])
    assert Schedule.objects.get().next_run == NOON + 2 * HOUR
    schedule = Schedule.objects.only("when").get()
    schedule.when = "0 15 * * *"
    schedule.save()
    assert Schedule.objects.get().next_run == NOON + 3 * HOUR
    Schedule.objects.update_or_create(name="a", defaults={"when": "0 16 * * *"})
    assert Schedule.objects.get().next_run == NOON + 4 * HOUR
    schedule.name = "b"
    with pytest.raises(ValueError, match="keeps its name"):
        schedule.save()


def test_saving_a_stale_one_off_repeats_nothing_and_a_copy_has_its_own_call(clock, report):
    schedule = add_schedule("a", report, NOON, args=[1])
    clock.run_at(NOON)
    schedule.save()
    assert schedule.next_run is None
    schedule.pk, schedule.name, schedule.args = None, "b", [2]
    schedule.save()
    clock.run_at(NOON)
    assert report.calls == [1, 2]


def test_bulk_create_checks_and_plans(clock, report):
    rows = [Schedule(name=name, job="report", when="1h", args=[name]) for name in "ab"]
    with pytest.raises(ValueError, match="do not fit"):
        Schedule.objects.bulk_create([*rows, Schedule(name="c", job="report", when="1h")])
    with pytest.raises(ValueError, match="add_schedule"):
        Schedule.objects.bulk_create(rows, update_conflicts=True, update_fields=["when"])
    Schedule.objects.bulk_create(rows)
    clock.run_at(NOON + HOUR)
    assert sorted(report.calls) == ["a", "b"]


def test_a_dump_keeps_what_has_run_and_a_written_fixture_is_planned(clock, report, tmp_path):
    add_schedule("done", report, NOON, args=[0])
    add_schedule("hourly", report, "1h", args=[2])
    clock.run_at(NOON)
    Schedule.objects.filter(name="done").update(args=[1])
    call_command("dumpdata", "django_distlock.Schedule", output=tmp_path / "dump.json", verbosity=0)
    Schedule.objects.all().delete()
    (tmp_path / "written.json").write_text(
        '[{"model": "django_distlock.schedule", "pk": 99,'
        ' "fields": {"name": "written", "job": "report", "when": "1h", "args": [3]}}]'
    )
    for _ in range(2):
        call_command("loaddata", tmp_path / "dump.json", tmp_path / "written.json", verbosity=0)
        clock.run_at(NOON + HOUR)
    assert sorted(report.calls) == [0, 2, 3]


@pytest.mark.parametrize("entry", [{"command": "check"}, {"program": ["true"]}])
def test_a_command_or_a_program_takes_a_schedule_but_no_arguments(db, settings, entry):
    settings.DISTLOCK_JOBS = {"entry": entry}
    assert add_schedule("a", "entry", "1h").job == "entry"
    with pytest.raises(ValueError, match="do not fit entry"):
        add_schedule("a", "entry", "1h", args=["--all"])
