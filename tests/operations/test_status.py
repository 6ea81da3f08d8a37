"""What `distlock status` and its neighbours tell somebody who is on call."""

import io
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta

import pytest
from django.core.management import CommandError, call_command
from django.test import override_settings

from django_distlock import signals, single_instance
from django_distlock.backends import get_backend
from django_distlock.runs import ledger
from django_distlock.jobs.ticks import to_micros
from django_distlock.models import Job, OwedRun, Run, SchedulerRow
from django_distlock.testing import held
from tests.operations.test_command import age_runs
from tests.operations.test_views import behind_a_relay
from tests.support.locks import holder, state, wait_for_waiters
from tests.support.nodes import acquire
from tests.support.waiting import wait_until

on_sqlite = pytest.mark.stores("sqlite")


def call(name="job", body=lambda: "ran", **options):
    with suppress(ZeroDivisionError):
        return single_instance(name=name, **options)(body)()


def sleep_in_a_job(started):
    call(body=lambda: (started.set(), time.sleep(900)))


@pytest.fixture
def status(distlock):
    def report():
        with suppress(CommandError):
            distlock("status", "--json")
        return json.loads(distlock.output)

    return report


@pytest.fixture
def sleeper(node, flag):
    """A node whose run of "job" never ends."""

    def start(lease):
        each, started = node(lease=lease), flag()
        each.start(sleep_in_a_job, started)
        started.wait()
        return each

    return start


@on_sqlite
def test_a_failure_is_a_warning_until_a_run_succeeds(distlock, status):
    call(body=lambda: 1 / 0)
    text = distlock("status")
    assert "All is well" not in text
    assert re.search("The last run of 'job' failed.*ZeroDivisionError", text)
    with pytest.raises(CommandError, match="1 warning") as raised:
        distlock("status", "--strict", "--json")
    assert (raised.value.returncode, json.loads(distlock.output)["ok"]) == (1, False)
    with held("job"):
        call()
    during = call(body=status)
    assert (during["ok"], len(during["warnings"])) == (True, 1)
    assert "All is well." in distlock("status", "--strict")


@on_sqlite
def test_a_slow_run_and_its_failure_are_seen_however_many_began_after_it(status):
    def body():
        for _ in range(21):
            call(key="other")
        Run.objects.filter(status="running").update(started_at=ledger.now() - timedelta(seconds=30))
        assert status()["warnings"] == []
        age_runs(seconds=31)
        (warning,) = status()["warnings"]
        assert re.search(r"'job' has run for 6\d.* It usually takes", warning)
        raise ZeroDivisionError

    call(body=body)
    (warning,) = status()["warnings"]
    assert "The last run of 'job' failed" in warning


@on_sqlite
def test_dropped_work_is_a_warning_for_a_day(distlock, status):
    call()
    now, why = ledger.now(), "The next tick came."
    Run.objects.create(
        job="job", status="skipped", reason=why, error=why, started_at=now, finished_at=now
    )
    call()
    assert re.search(f"A call of 'job' was dropped at .* {why}", distlock("status"))
    age_runs(hours=25)
    assert status()["warnings"] == []


@on_sqlite
@pytest.mark.parametrize("needs", ["schedule", "recover", "owed"])
def test_a_job_that_needs_a_scheduler_has_a_problem_without_one(status, needs):
    options = {"schedule": {"schedule": "0 3 * * *"}, "recover": {"recover": 1}, "owed": {}}
    _declared = single_instance(name="job", **options[needs])(lambda: None)
    if needs == "owed":
        OwedRun.objects.create(id="a", job="job", route="command", budget=1, fired_at=0, expires=0)
        assert status()["ok"]
        OwedRun.objects.update(route="job")
    now = to_micros(ledger.now())
    SchedulerRow.objects.create(id="a", node="a", pid=1, jobs=["job"], seen_at=now - 31_000_000)
    (problem,) = status()["problems"]
    assert re.search("'job' has .* no live scheduler or beat", problem)
    SchedulerRow.objects.update(seen_at=now)
    assert status()["ok"]


@pytest.mark.stores("redis")
def test_a_crash_is_unknown_then_presumed_then_heard(
    distlock, status, store, sleeper, caplog, settings
):
    settings.DISTLOCK = store.locks(LEASE=2)  # for which the restarted server sits out
    sleeper(lease=2).kill()
    store.server.kill()
    assert distlock("history", "--json")[0]["status"] == "unknown"
    assert status()["jobs"][0]["last_result"] == "unknown"
    store.server.start()
    wait_until(lambda: status()["ok"] and holder("job") is None)
    assert "The last run of 'job' is presumed crashed." in distlock("status")
    heard = []

    def hear(run, **kwargs):
        heard.append(run.status)

    signals.run_crashed.connect(hear)
    call()
    assert heard == ["crashed"]
    assert [each.levelname for each in caplog.records if "crashed on" in each.message] == ["ERROR"]


@pytest.mark.stores("redis")
def test_prune_does_not_take_a_lost_key_for_a_death(distlock, store, sleeper, caplog):
    sleeper(lease=4)
    with override_settings(DISTLOCK=store.locks(LEASE=4)):
        get_backend().client.command(b"DEL", get_backend().keys("job")[0])
        distlock("prune")
    assert (Run.objects.get().status, "crashed" in caplog.text) == ("lost", False)


@pytest.mark.stores("postgres")
@pytest.mark.parametrize("recorded_by", ["itself", "the next holder", "prune"])
def test_a_forced_release_is_lost_with_no_scheduler(distlock, sleeper, caplog, recorded_by):
    running = sleeper(lease=6 if recorded_by == "itself" else 30)
    if recorded_by != "itself":
        running.freeze()
    distlock("release", "job", "--reason", "It hangs.")
    says = r"lost\b.*released by \S+@.* Its code may still be running"
    # The event follows the revocation, so a live run's first report may not name the release.
    wait_until(lambda: re.search(says, distlock("history")))
    if recorded_by != "itself":
        get_backend().evict("job", Run.objects.get().claim)  # as if it had run out
    wait_until(lambda: holder("job") is None)
    assert re.search(says, distlock("status"))
    if recorded_by == "prune":
        distlock("prune")
    elif recorded_by == "the next holder":
        call()
    run = wait_until(lambda: Run.objects.filter(status="lost").first())
    assert ("released by" in run.reason, "crashed" in caplog.text) == (True, False)


@pytest.mark.stores("postgres")
def test_history_gives_up_on_a_silent_ledger(distlock, store):
    with behind_a_relay(store) as relay, ThreadPoolExecutor(1) as thread:
        relay.silence()
        try:
            assert thread.submit(distlock, "history").exception(timeout=20).returncode == 69
        finally:
            relay.cut()


@pytest.mark.each_vendor
def test_names_are_exact(distlock, status):
    for name in ("backup", "Backup", "bäckup"):
        call(name, lambda name=name: 1 / (name == "backup"))
    assert [row["job"] for row in distlock("history", "backup", "--json")] == ["backup"]
    assert [text.split("'")[1] for text in status()["warnings"]] == ["Backup", "bäckup"]


@on_sqlite
def test_a_pin_is_split_and_a_typo_is_named(distlock, status):
    def pin(*typed):
        errors = io.StringIO()
        call_command("distlock", "pin", "job", *typed, stdout=io.StringIO(), stderr=errors)
        return Job.objects.get().nodes, errors.getvalue()

    for name in ("node-1", "node-2", "node-3", "rack 4"):
        with override_settings(DISTLOCK_NODE=name):
            assert call(nodes="node-*, rack 4") == "ran"
    assert pin("node-1 node-2,\tNODE-3") == (["node-1", "node-2", "NODE-3"], "")
    assert pin("rack 4") == (["rack 4"], "")
    assert status()["warnings"] == []
    nodes, said = pin("node-1", "node3")
    assert nodes == ["node-1", "node3"]
    assert "'node3', which matches no known node. Did you mean 'node-3'" in said
    assert [f"Warning: {text}\n" for text in status()["warnings"]] == [said]


@on_sqlite
@pytest.mark.parametrize("use_tz", [True, False])
def test_times_are_in_one_named_zone(distlock, use_tz):
    with override_settings(TIME_ZONE="Asia/Tokyo", USE_TZ=use_tz):
        for _ in range(2):
            call("ticks", once_per="0 3 1 1 *")
            call("rests", min_interval=timedelta(days=1))
        call(body=lambda: 1 / 0)
        text = distlock("history") + distlock("status")
    assert re.search(r"The tick \d+-01-01 03:00:00 JST", text)
    assert set(re.findall(r"\d\d-\d\d \d\d:\d\d:\d\d(.{4})", text)) == {" JST"}


@pytest.mark.stores("sqlite", "postgres", "mariadb", "redis", "zookeeper", "redis+table")
def test_list_names_the_first_waiters_in_their_order(distlock, node):
    first, others = node("first"), node("other")
    with held("a"), held("b"):
        for count, each in enumerate((first, others, others, others), 1):
            each.start(acquire, "a")
            wait_for_waiters("a", count)
        _, a, b = distlock("list").splitlines()
        assert state("a").waiters == 4
    other = f"other (pid {others.pid})"
    assert a.endswith(f"4: first (pid {first.pid}), {other}, {other}, ...")
    assert b.endswith(" 0")
