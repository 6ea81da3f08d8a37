import logging
import re
import sqlite3
from contextlib import closing
from datetime import datetime, timedelta, timezone

import pytest
from django.db import DatabaseError, connection, connections
from django.test.utils import CaptureQueriesContext

from django_distlock import single_instance
from django_distlock.jobs import registry
from django_distlock.models import Call, Event, Job, Run, Schedule
from django_distlock.scheduler.stored import StoredSchedules

from . import scene
from .pages import EVENTS, HTML, JOBS, RUNS, SCHEDULES, add_run, job_url, links, listed, text

ADD, SECRET = f"{SCHEDULES}add/", "s3cret"
FORM = {"name": "report:42", "job": "report", "when": "0 8 * * *", "timezone": "Asia/Tokyo"}
FORM |= {"args": "[42]", "kwargs": "{}", "enabled": "on"}
on_sqlite = pytest.mark.stores("sqlite")


@pytest.fixture(autouse=True)
def _jobs(_own_jobs):
    options = {"report": {}, "nightly": {"once_per": "1d"}, "quiet": {"audit": False}}
    kept = [
        single_instance(name=name, **each)(lambda customer, token="": None)
        for name, each in options.items()
    ]
    yield
    kept.clear()


def add(name="report:42", when="0 8 * * *"):
    values = {"job": "report", "when": when, "timezone": "Asia/Tokyo", "args": [42]}
    return f"{SCHEDULES}{Schedule.objects.create(name=name, **values).pk}/"


def errors(response):
    return {field: " ".join(said) for field, said in response.context["adminform"].errors.items()}


@pytest.mark.each_vendor
def test_each_change_leaves_an_event_without_the_arguments(operator, caplog):
    from django.contrib.admin.models import LogEntry

    caplog.set_level(logging.INFO, "django_distlock")
    client = operator()
    typed = {"name": f" {HTML} ", "when": " 0  8 * * * ", "timezone": " asia/tokyo ", "args": " "}
    client.post(ADD, FORM | typed | {"kwargs": f"{{'customer': '{SECRET}'}}"})
    row = Schedule.objects.get()
    assert (row.name, row.when, row.timezone) == (HTML, "0 8 * * *", "Asia/Tokyo")
    assert (row.args, row.kwargs) == ([], {"customer": SECRET})
    url = f"{SCHEDULES}{row.pk}/"
    page = client.get(f"{url}change/")
    assert len(set(re.findall(r"\S+ 08:00:00 JST", text(page)))) == 3
    assert SECRET in page.text
    assert HTML not in page.text + client.get(SCHEDULES).text

    for _ in range(2):  # the second changes nothing
        client.post(f"{url}change/", FORM | {"args": f'["{SECRET}"]', "enabled": ""})
    assert Schedule.objects.get().name == HTML
    client.post(f"{url}delete/", {"post": "yes"})

    assert not Schedule.objects.exists()
    assert [(e.kind, e.subject, e.detail) for e in listed(client, EVENTS, job="report")] == [
        ("removed", HTML, "a schedule of report"),
        ("changed", HTML, "the schedule's args, kwargs, enabled (switched off)"),
        ("added", HTML, "a schedule of report: 0 8 * * * in Asia/Tokyo"),
    ]
    assert "operator-1" in caplog.text
    assert SECRET not in f"{list(Event.objects.values())}{list(LogEntry.objects.values())}"
    assert SECRET not in caplog.text


@on_sqlite
def test_each_error_is_at_its_field(operator):
    client, _ = operator(), add("taken")
    form = client.get(ADD).context["adminform"].form
    assert [name for name, _ in form.fields["job"].choices] == ["", "report"]
    for field, typed, says in [
        ("name", " taken ", "already exists"),
        ("job", "nightly", "valid choice"),
        ("when", "0 0 30 2 *", "when"),
        ("when", "2030-13-01 08:00", "is not a time"),
        ("timezone", "Asia/Tokio", "Asia/Tokyo"),
        ("args", "[42", "not JSON"),
        ("args", "[" * 5000, "not JSON"),
        ("args", "42", "must be a list"),
        ("args", "[NaN]", "not JSON"),
        ("args", r'["\ud800"]', "surrogate"),
        ("args", "", "do not fit"),
        ("kwargs", "[1]", "must be a dict"),
        ("kwargs", '{"colour": 1}', "do not fit"),
    ]:
        found = errors(client.post(ADD, FORM | {field: typed}))
        assert list(found) == [field], typed
        assert says in found[field]
    assert (Schedule.objects.count(), Event.objects.count()) == (1, 0)


@on_sqlite
@pytest.mark.parametrize("fault", [{"job": "gone"}, {"job": "nightly"}, {"when": "soon"}])
def test_a_broken_schedule_is_marked_and_can_be_switched_off_and_mended(operator, fault):
    client, url = operator(), f"{add()}change/"
    Schedule.objects.update(**fault)
    assert "No longer fits" in text(client.get(SCHEDULES))
    assert list(errors(client.post(url, FORM | fault))) == list(fault)
    client.post(url, FORM | fault | {"enabled": ""})
    assert not Schedule.objects.get().enabled
    assert "08:00:00 JST" in text(client.post(url, FORM, follow=True))


@pytest.mark.stores("sqlite", "postgres")
def test_a_bulk_delete_cancels_calls_and_is_all_or_nothing(operator, monkeypatch):
    due = datetime.now(timezone.utc) - timedelta(seconds=10)
    client, _ = operator(), [add(name, due) for name in "ab"]
    stored = StoredSchedules(registry.declared_jobs())
    stored.look()
    stored.fire()
    chosen = list(Schedule.objects.values_list("pk", flat=True))
    data = {"action": "delete_selected", "_selected_action": chosen, "post": "yes"}

    def refuse(*args, **kwargs):
        raise DatabaseError("disk full")

    with monkeypatch.context() as patch:
        patch.setattr(Event, "save", refuse)
        assert client.post(SCHEDULES, data).status_code == 503
        assert client.post(ADD, FORM).status_code == 503
    assert Schedule.objects.count() == Call.objects.filter(state="waiting").count() == 2

    client.post(SCHEDULES, data)
    assert Schedule.objects.count() == Call.objects.filter(state="waiting").count() == 0
    assert sorted(Event.objects.values_list("subject", flat=True)) == ["a", "b"]


@on_sqlite
def test_permissions_and_an_outage(operator, settings):
    url = add()
    pages = {SCHEDULES: "view", f"{url}change/": "view", ADD: "add", f"{url}delete/": "delete"}
    clients = {may: operator(f"{may}_schedule") for may in ("view", "add", "delete")}
    assert "Args: [42]" in text(clients["view"].get(f"{url}change/"))
    assert clients["view"].post(f"{url}change/", FORM).status_code == 403
    for allowed in (200, 503):
        for may, client in clients.items():
            for page, needed in pages.items():
                assert client.get(page).status_code == (allowed if may == needed else 403)
        settings.DISTLOCK_DATABASE = "other"  # which has no tables


@on_sqlite
def test_schedules_and_their_events_are_on_the_ledgers_database(operator, settings):
    client, settings.DISTLOCK_DATABASE = operator(), "other"
    with closing(sqlite3.connect(connections["other"].settings_dict["NAME"])) as other:
        connection.connection.backup(other)  # quicker than migrating it
    assert "08:00:00 JST" in text(client.post(ADD, FORM | {"_continue": 1}, follow=True))
    assert not Schedule.objects.using("default").exists()
    url = f"{SCHEDULES}{Schedule.objects.get().pk}/"
    assert list(errors(client.post(ADD, FORM))) == ["name"]
    assert "09:00:00" in text(
        client.post(f"{url}change/", FORM | {"when": "0 9 * * *"}, follow=True)
    )
    client.post(f"{url}delete/", {"post": "yes"})
    assert [Event.objects.using(alias).count() for alias in ("default", "other")] == [0, 3]


@on_sqlite
def test_the_list_searches_and_loads_no_arguments(operator):
    client, _ = operator(), [add(name) for name in ("a:1", "b:1", "b:2")]
    Schedule.objects.filter(name="b:2").update(enabled=False, job="other")
    for query, names in [
        ({"q": " B: REP"}, ["b:1"]),
        ({"job": "other"}, ["b:2"]),
        ({"enabled__exact": 1}, ["a:1", "b:1"]),
    ]:
        with CaptureQueriesContext(connection) as queries:
            assert [each.name for each in listed(client, SCHEDULES, **query)] == names
        assert '"args"' not in str(queries.captured_queries)
    assert client.get(SCHEDULES, {"q": "\0"}).status_code == 400


@on_sqlite
def test_jobs_runs_and_schedules_link_to_each_other(operator):
    client, url, tick = operator(), f"{add()}change/", datetime(2024, 1, 1, tzinfo=timezone.utc)
    assert "1 stored schedule · next in" in text(client.get(JOBS))
    run, _ = add_run(schedule="report:42", zone="Asia/Tokyo", tick=tick), add_run()
    run_url, page = f"{RUNS}{run.pk}/change/", client.get(url)
    assert links(page, "Job<") == [job_url("report")]
    assert listed(client, links(page, "Runs<")[-1]) == [run]
    assert links(client.get(run_url), "report:42") == [url]
    [of_job] = links(client.get(job_url("report")), "All its schedules")
    assert listed(client, of_job) == [Schedule.objects.get()]

    outsider = operator("view_run", "view_job")
    assert SCHEDULES not in outsider.get(run_url).text + outsider.get(job_url("report")).text
    assert "report:42 Tick: 2024-01-01 09:00:00 JST (Asia/Tokyo)" in text(outsider.get(run_url))
    Job.objects.create(name="paris", once_per="CRON_TZ=Europe/Paris 0 1 * * *")
    page = client.get(f"{RUNS}{add_run('paris', tick=tick).pk}/change/")
    assert "Tick: 2024-01-01 01:00:00 CET" in text(page)


@on_sqlite
def test_a_retry_does_not_read_as_a_recovery(operator):
    client, (first, _) = operator(), scene.add_recovery("report")
    Job.objects.create(name="report")
    scene.add_scheduler("node-1", jobs=["report"])
    scene.add_waiting_call("report", number=1, ended=1, failures=1, outcome="retried")
    for error, says in [
        ("Traceback", ["Retries the run that failed on node-1", "Retried on node-2"]),
        ("", ["Continues the run on node-1", "Continued on node-2"]),
    ]:
        Run.objects.filter(pk=first.pk).update(status="retried", error=error)
        page = text(client.get(job_url("report")))
        assert all(each in page for each in [*says, "it waits for its retry"])
        assert "ecover" not in page
