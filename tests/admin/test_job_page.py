"""The order of the Jobs page, and a job's own page."""

import io
import re
from contextlib import suppress

import pytest
from django.core.management import CommandError, call_command
from django.utils.timezone import localtime

from django_distlock import single_instance
from django_distlock.models import Call, Event, Job
from django_distlock.operations.status import current_status
from django_distlock.prometheus import exposition

from . import scene
from .pages import EVENTS, JOBS, LOCKS, RUNS, add_run, job_url, links, text


@pytest.mark.stores("postgres", "mariadb")
def test_jobs_that_need_attention_come_first_and_say_why(operator):
    scene.bad_night()
    client = operator()
    in_order = [
        "2 jobs need attention",
        "scheduler on node-1 .* beat on node-3",
        "send_invoices .* The last run failed.* SMTPServerDisconnected",
        "rebuild_index It is pinned to 'node3', which matches no known node",
        "Other jobs .*charge_subscriptions .*sync_stock .*paused by on-call",
    ]
    assert re.search(".*".join(in_order), text(client.get(JOBS)))

    page = client.get(job_url(scene.INVOICES))
    assert re.search(r"Schedule\s*0 3 \* \* \* Next run\s*\S+ 03:00:00", text(page))
    assert "by hand The lock is held by node-2" in text(page)
    assert 'aria-label="17 of the last 20 runs succeeded. The longest took' in page.text


@pytest.mark.stores("postgres", "mariadb")
def test_each_record_and_form_opens_with_long_names(operator):
    client, run = operator(), scene.long_names()
    job, event = Job.objects.get(), Event.objects.get(kind="paused")
    year = localtime(run.started_at).year
    for url, says in {
        f"{RUNS}?started_at__year={year}": "failed.*KeyError",
        f"{RUNS}{run.pk}/change/": scene.LONG_KEY,
        f"{EVENTS}?job={job.name}": "2 events",
        f"{EVENTS}{event.pk}/change/": event.reason,
        f"{JOBS}{job.pk}/pin/": f"Known nodes:.*{scene.LONG_NODE}",
        f"{JOBS}{job.pk}/resume/": "State: ?paused",
    }.items():
        assert re.search(says, text(client.get(url))), url


@pytest.mark.stores("sqlite")
def test_all_is_well_only_if_status_says_so(operator):
    client = operator()
    assert "All is well. No scheduler or beat is alive." in text(client.get(JOBS))
    _job = single_instance(name="nightly", schedule="0 3 * * *")(lambda: None)
    page = client.get(JOBS)
    assert "All is well" not in text(page)
    assert "no live scheduler" in text(page)
    assert links(page, "nightly<") == [job_url("nightly")]


@pytest.mark.stores("sqlite")
def test_a_recovered_run_links_to_the_one_that_crashed_and_back(operator):
    Job.objects.create(name="report")
    client, (crashed, recovered) = operator(), scene.add_recovery("report")
    add_run(task_id=crashed.task_id, call_id="a retry", number=1)
    first, second = (f"{RUNS}{run.pk}/change/" for run in (crashed, recovered))
    for url in (first, RUNS, job_url("report")):
        assert links(client.get(url), "Started again on") == [second]
    for url in (second, RUNS, job_url("report")):
        assert links(client.get(url), "Recovers the crashed run on node-1") == [first]
    assert links(client.get(first), "report<") == [job_url("report")]


@pytest.mark.stores("sqlite")
def test_a_call_waits_only_until_its_run_starts_and_its_payload_is_never_shown(operator):
    client, (crashed, _) = operator(), scene.add_recovery("job")
    Job.objects.create(name="job")
    stored = {"kind": "message", "recover": 2, "number": 1, "payload": "card-number"}
    scene.add_waiting_call("job", "It has started.", state="running", due_at=None, **stored)
    Call.objects.update(id=crashed.call_id)
    scene.add_waiting_call("job", "Its lock is busy.", **stored)

    page = text(client.get(job_url("job")))
    assert re.search("1 waiting call .* recovery No live .* Its lock is busy.", page)
    assert "It has started" not in page
    shown = io.StringIO(exposition(current_status()).decode())
    shown.seek(0, io.SEEK_END)
    for url in (JOBS, job_url("job"), RUNS, f"{RUNS}{crashed.pk}/change/", EVENTS, LOCKS):
        shown.write(client.get(url).text)
    for action in ("status", "history"):
        with suppress(CommandError):
            call_command("distlock", action, "--json", stdout=shown)
    assert "no live scheduler or beat would start it" in shown.getvalue()
    assert "card-number" not in shown.getvalue()


@pytest.mark.stores("sqlite")
def test_a_job_page_keeps_to_the_users_permissions_and_its_actions_return_to_it(operator):
    Job.objects.create(name="report")
    add_run(status="failed", reason="ValueError: private")
    url, client = job_url("report"), operator("view_job", "pause_job")
    assert operator("view_run").get(url).status_code == 403
    for page in (client.get(url), client.get(JOBS)):
        assert "The last run failed" in text(page)
        assert not re.search(f"private|{RUNS}|/pin/", page.text)
    [pause] = links(client.get(url), "Pause<")
    assert client.post(pause).url == url


@pytest.mark.stores("sqlite")
def test_no_reason_is_shown_without_the_permission_to_view_runs(operator):
    Job.objects.create(name="report")
    failure, drop = "ValueError: The job 'report' has a private key", "A private call came.\n"
    add_run(status="skipped", reason=drop, dropped=True, ago=9)
    add_run(status="failed", reason=failure)
    scene.add_waiting_call("report", "Lock 'private' is held.", tries=1)
    limited, full = operator("view_job"), operator("view_job", "view_run")
    for url in (JOBS, job_url("report")):
        assert re.search("The last run failed.*A call was dropped", text(limited.get(url)))
        assert "private" not in limited.get(url).text
        assert failure in text(full.get(url))
    assert "Lock 'private' is held." in text(full.get(job_url("report")))


@pytest.mark.stores("sqlite")
def test_a_call_with_no_stored_reason_says_why_it_waits(operator):
    client, job = operator(), Job.objects.create(name="report")

    scene.add_scheduler("node-1", jobs=["report"])

    def why(**fields):
        Call.objects.all().delete()
        scene.add_waiting_call("report", key="report", **fields)
        page = text(client.get(job_url("report")))
        return page.partition("Why it waits")[2].partition("Recent runs")[0]

    assert "Nobody has started it yet" in why()
    assert "started or sent, but no run has begun" in why(tries=1, sends=1)
    assert "2100-01-0" in why(due_at=4102531200 * 10**6)
    job.paused = True
    job.save()
    assert "The job is paused" in why(tries=1)
