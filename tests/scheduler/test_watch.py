"""Finding deaths and sweeping, on rows that stand for other nodes' runs and calls."""

from contextlib import suppress
from datetime import timedelta

import pytest
from django.db.backends.utils import CursorWrapper

from django_distlock import LockUnavailable, single_instance
from django_distlock.backends.holder import MACHINE
from django_distlock.db import orm
from django_distlock.jobs.registry import declared_jobs
from django_distlock.models import Call, Job, Run
from django_distlock.runs import calls, deaths, heartbeat, ledger, record, steps
from django_distlock.scheduler.starters import BATCH, Starter
from django_distlock.scheduler.sweep import Sweep
from django_distlock.utils.clock import micros, monotonic
from django_distlock.utils.text import digest

pytestmark = pytest.mark.stores("postgres")


def add_calls(job, numbers, **values):
    values = {"kind": "message", "job": job, "recover": 1, "changed_at": 1} | values
    rows = [
        Call(
            id=calls.id_of(f"{job}{n}"), task_id=f"{job}{n}", key=f"{job}{n}", fired_at=n, **values
        )
        for n in numbers
    ]
    return Call.objects.bulk_create(rows, batch_size=1000)


def add_waiting_calls(job, numbers):
    now = ledger.now_in_micros()
    add_calls(job, numbers, **steps.due(now, now + micros(60)))


def add_silent_runs(job, numbers):
    """Runs that began a minute ago with a lease of 30 s, and have shown no life since."""
    values = {"job": job, "status": "running", "node": "gone", "backend": "default", "number": 1}
    values |= {"began": True, "lease": micros(30)}
    values["started_at"] = orm.stored(ledger.now() - timedelta(minutes=1))
    rows = [
        Run(
            **{"key": call.key, "call_id": call.pk, "nonce": call.pk, "claim": call.pk},
            series=digest(job, call.key),
            running_under=record.lock_index("default", [call.key]),
            **values,
        )
        for call in add_calls(job, numbers, state="running", number=1)
    ]
    return Run.objects.bulk_create(rows, batch_size=1000)


class Queue(Starter):
    """Notes what it is asked to send, for the jobs that it declares."""

    kinds = ("message",)

    def __init__(self, *names):
        self.functions = [single_instance(name=name, recover=1)(lambda: None) for name in names]
        self.jobs, self.sent = {name: declared_jobs()[name] for name in names}, []

    def start(self, call):
        self.sent.append(call.task_id)

    def time_to_start(self, call):
        return None


@pytest.fixture
def watch(store, monkeypatch):
    """A new watcher. `watch(seconds)` looks twice a second for that long, and counts crashes."""
    contact, clock = deaths._Contact(), [monotonic()]
    monkeypatch.setattr(deaths, "_contact", lambda: contact)
    monkeypatch.setattr(deaths, "monotonic", lambda: clock[0])

    def watch(seconds):
        for _ in range(int(seconds / deaths.INTERVAL)):
            deaths.look()
            clock[0] += deaths.INTERVAL
        return Run.objects.filter(status="crashed").count()

    watch.clock = clock
    return watch


@pytest.fixture
def queries(monkeypatch):
    seen, execute = [], CursorWrapper.execute
    monkeypatch.setattr(CursorWrapper, "execute", lambda *args: seen.append(1) or execute(*args))
    return seen


def test_a_new_watcher_first_gives_live_runs_time_to_report(watch):
    alive, dead = add_silent_runs("job", range(2))
    assert watch(deaths.TIME_TO_REPORT) == 0
    heartbeat.write([alive.claim])
    assert watch(1) == 1
    assert Run.objects.get(status="crashed") == dead


@pytest.mark.parametrize("has_watched_before", [False, True])
def test_a_death_on_this_host_neither_hides_nor_hastens_the_next(watch, has_watched_before):
    if has_watched_before:
        add_silent_runs("earlier", range(1))
        watch(deaths.TIME_TO_REPORT + 1)
        watch(10)
    (exited,) = add_silent_runs("exited", range(1))
    Run.objects.filter(pk=exited.pk).update(machine=MACHINE, pid=2**22 + 1)  # above Linux's limit
    crashes = watch(deaths.INTERVAL)
    assert crashes == 1 + has_watched_before

    add_silent_runs("silent", range(1))
    assert watch(deaths.TIME_TO_REPORT) == crashes
    assert watch(1) == crashes + 1


@pytest.mark.parametrize("outage", ["refuses", "stalls"])
def test_so_does_one_that_has_met_an_outage(watch, monkeypatch, outage):
    def write(claims):
        if outage == "refuses":
            raise LockUnavailable("The database is read-only.")
        watch.clock[0] += 4

    add_silent_runs("job", range(1))
    assert watch(deaths.TIME_TO_REPORT) == 0
    with monkeypatch.context() as patch, suppress(LockUnavailable):
        patch.setattr(heartbeat, "write", write)
        deaths.look()
    assert watch(deaths.TIME_TO_REPORT - 1) == 0
    assert watch(2) == 1


def test_a_run_that_reports_while_the_lock_server_is_asked_is_not_dead(watch, monkeypatch):
    [run] = add_silent_runs("job", range(1))
    monkeypatch.setattr(deaths, "_held_claims", lambda runs: heartbeat.write([run.claim]) or set())
    assert watch(deaths.TIME_TO_REPORT + 1) == 0


def test_calls_that_wait_for_a_paused_job_cost_no_queries_and_delay_no_other(store, queries):
    Job.objects.create(name="paused", paused=True)
    sweep, costs = Sweep(queue := Queue("paused", "other")), []
    for number, backlog in enumerate([range(1), range(1, 3 * BATCH)]):
        add_waiting_calls("paused", backlog)
        add_waiting_calls("other", [number])
        queries.clear()
        assert not sweep.run_once()
        costs.append(len(queries))
    assert queue.sent == ["other0", "other1"]
    assert 0 < costs[1] <= costs[0]


def test_runs_that_die_together_cost_a_few_queries_each_and_delay_no_other_job(watch, queries):
    count = 2 * BATCH + 1
    sweep = Sweep(queue := Queue("job", "other"))
    add_silent_runs("job", range(count))
    watch(deaths.TIME_TO_REPORT)
    queries.clear()
    assert watch(deaths.INTERVAL) == count

    add_waiting_calls("other", [0])
    assert sweep.run_once()
    assert queue.sent[BATCH:] == ["other0"]
    while sweep.run_once():
        pass
    assert len(queue.sent) == len(set(queue.sent)) == count + 1
    assert count < len(queries) < 6 * count
