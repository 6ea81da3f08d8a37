"""Real beats, on PostgreSQL and a Redis broker."""

import json
import signal
from datetime import datetime, timezone
from itertools import pairwise
from typing import NamedTuple

import pytest
from django.apps import apps
from django.db import connection

from django_distlock.models import BeatEntry, SchedulerRow
from django_distlock.runs import ledger
from tests.support.celery_cluster import redis_broker, start_beat, start_worker, wait_until_ready
from tests.support.servers import HOST, PASSWORD, Redis
from tests.support.waiting import stays_true, wait_until

from .turns import SECOND

pytestmark = pytest.mark.stores("postgres")

WAITING = "Beat is waiting out a failure"
DATABASE_SCHEDULER = "django_distlock.beat.database.DatabaseScheduler"


class Message(NamedTuple):
    tick: datetime
    id: str
    task: str
    sender: int


class Cluster:
    def __init__(self, project, broker):
        self.project, self.broker = project, broker
        project.configure(
            **redis_broker(broker.port),
            CELERY_IMPORTS=["tests.beat.tasks"],
        )
        self.tick_every(1)

    def tick_every(self, seconds):
        schedule = {"entry": {"task": "tick", "schedule": seconds}}
        self.project.configure(CELERY_BEAT_SCHEDULE=schedule)

    def start(self, *skews, **options):
        """One beat for each skew, in seconds."""
        beats = [
            start_beat(
                self.project,
                f"beat-{len(self.project.processes)}",
                env={"TEST_SKEW": str(skew)},
                **options,
            )
            for skew in skews
        ]
        wait_until_ready(*beats)
        return beats

    def sent(self, task="tick"):
        """What waits in the queue, oldest first."""
        import redis

        with redis.Redis(HOST, self.broker.port, db=2) as client:
            found = [json.loads(raw)["headers"] for raw in client.lrange("celery", 0, -1)]
        return [_message(headers) for headers in reversed(found) if headers["task"] == task]

    def wait_for_ticks(self, count):
        """Return just after the last is cleared, when no beat is in mid-publish."""
        wanted = len(self.sent()) + count
        wait_until(lambda: len(self.sent()) >= wanted)
        wait_until(lambda: not BeatEntry.objects.filter(pending_since__isnull=False).exists())
        return self.sent()[wanted - count :]

    def trap(self, number):
        """Signal the next beat that claims a tick. Return it and that tick."""
        (self.project.folder / number.name).touch()
        sprung = self.project.folder / f"{number.name}.sprung"
        wait_until(sprung.exists)
        pid, tick = sprung.read_text().split()
        (beat,) = (process for process in self.project.processes if process.pid == int(pid))
        return beat, datetime.fromisoformat(tick)


def _message(headers):
    pid = int(headers["origin"].partition("@")[0].removeprefix("gen"))
    tick = datetime.fromisoformat(headers["distlock_fired_at"])
    return Message(tick, headers["id"], headers["task"], pid)


@pytest.fixture
def cluster(project, servers):
    broker = servers.get(Redis)
    with broker.client() as client:
        client.flushall()
    return Cluster(project, broker)


def gaps(ticks):
    return [(later - earlier) / SECOND for earlier, later in pairwise(ticks)]


def ticks_of(messages):
    return [message.tick for message in messages]


def senders(messages):
    return {message.sender for message in messages}


def stop(*beats):
    for beat in beats:
        beat.terminate()
    for beat in beats:
        assert beat.wait(30) == 0, beat.log.read_text()
        # Celery's AsyncResult.__del__ prints one if its Redis is down.
        assert "Traceback" not in beat.log.read_text().partition("Exception ignored in")[0]


def test_no_tick_is_doubled_or_missed_as_skewed_beats_die_freeze_and_restart(cluster):
    fast, slow, right = cluster.start(180, -180, 0)
    first = cluster.wait_for_ticks(2)[-1]

    fast.kill()
    right.send_signal(signal.SIGSTOP)
    assert senders(cluster.wait_for_ticks(2)) == {slow.pid}
    (fast,) = cluster.start(180)
    cluster.wait_for_ticks(1)
    slow.kill()
    assert senders(cluster.wait_for_ticks(2)) == {fast.pid}
    right.send_signal(signal.SIGCONT)
    cluster.wait_for_ticks(1)
    stop(fast)
    assert senders(cluster.wait_for_ticks(1)) == {right.pid}

    sent = cluster.sent()
    sent = sent[sent.index(first) :]
    assert set(gaps(ticks_of(sent))) == {1}
    assert len({message.id for message in sent}) == len(sent)
    assert 0 <= (ledger.now() - sent[-1].tick) / SECOND < 60


def test_each_tick_runs_once_when_beats_freeze_and_die_between_claim_and_publish(cluster):
    worker = start_worker(cluster.project, "worker", "--pool=threads", "--concurrency=2")
    cluster.start(0, 0, 0)
    wait_until_ready(worker)
    ran = cluster.project.folder / "ran"
    wait_until(lambda: ran.exists() and ran.read_text())

    def runs():
        return sorted(map(datetime.fromisoformat, ran.read_text().split()))

    frozen, held = cluster.trap(signal.SIGSTOP)
    wait_until(lambda: runs()[-1] > held)
    killed, dropped = cluster.trap(signal.SIGKILL)
    assert killed.wait(30) == -signal.SIGKILL
    wait_until(lambda: runs()[-1] > dropped)

    frozen.send_signal(signal.SIGCONT)  # it now publishes the tick that it claimed
    wait_until(lambda: "a copy of it has been handled" in worker.log.read_text())
    last = runs()[-1]
    wait_until(lambda: runs()[-1] > last)
    ticks = [tick for tick in runs() if tick >= held]
    assert ticks[0] == held
    assert set(gaps(ticks)) == {1}


def test_an_old_schedule_file_brings_no_tick_back(cluster):
    cluster.tick_every(0.25)
    (stock,) = cluster.start(-3600, scheduler="celery.beat.PersistentScheduler")
    wait_until(cluster.sent)
    stock.kill()  # it would miss a SIGTERM that arrived in a finalizer
    stock.wait(30)
    assert list(cluster.project.folder.glob("celerybeat-schedule*"))
    old = len(cluster.sent())

    (first,) = cluster.start(0)
    cluster.wait_for_ticks(2)
    _, dropped = cluster.trap(signal.SIGKILL)
    first.wait(30)
    cluster.start(0)
    cluster.wait_for_ticks(2)

    sent = cluster.sent()[old:]
    assert sent[0].tick > ledger.now() - 600 * SECOND
    assert dropped in ticks_of(sent)
    assert ticks_of(sent) == sorted(set(ticks_of(sent)))


@pytest.mark.parametrize("part", ["database", "broker"])
def test_beat_outlasts_an_outage_and_resumes_without_a_burst(cluster, store, part):
    server = store.server if part == "database" else cluster.broker
    cluster.tick_every(0.25)
    (beat,) = cluster.start(0)
    wait_until(cluster.sent)

    server.stop()
    gone = datetime.now(timezone.utc)
    wait_until(lambda: WAITING in beat.log.read_text())
    stays_true(lambda: beat.log.read_text().count(WAITING) == 1, 1.5)
    back = datetime.now(timezone.utc)
    server.start()
    wait_until(lambda: sum(message.tick > back for message in cluster.sent()) >= 2)

    # Of the outage's ticks: the one that was pending, and the latest.
    late = [tick for tick in ticks_of(cluster.sent()) if gone < tick <= back]
    assert len(late) <= 2
    stop(beat)
    assert PASSWORD not in beat.log.read_text()


def test_database_beats_share_edits_one_offs_and_counts(periodic_tasks, cluster, settings):
    cluster.project.configure(INSTALLED_APPS=settings.INSTALLED_APPS)
    beats = cluster.start(180, -180, 0, scheduler=DATABASE_SCHEDULER)
    cluster.wait_for_ticks(2)

    clocked = apps.get_model("django_celery_beat", "ClockedSchedule").objects
    intervals = apps.get_model("django_celery_beat", "IntervalSchedule").objects
    at = clocked.create(clocked_time=ledger.now() + 2 * SECOND)
    periodic_tasks.create(name="clocked", task="clocked", clocked=at, one_off=True)
    each_second = intervals.create(every=1, period="seconds")
    periodic_tasks.create(name="once", task="once", interval=each_second, one_off=True)
    cluster.wait_for_ticks(1)
    entry = periodic_tasks.get(name="entry")
    entry.interval = intervals.create(every=2, period="seconds")
    entry.save(update_fields=["interval"])
    cluster.wait_for_ticks(3)
    stop(*beats)

    ticks = sorted(set(ticks_of(cluster.sent())))  # a slow publish is repeated by another beat
    assert min(gaps(ticks)) == 1
    assert gaps(ticks)[-2:] == [2, 2]
    assert ticks_of(cluster.sent("clocked")) == [at.clocked_time]
    (once,) = cluster.sent("once")
    stored = periodic_tasks.filter(task__in=["tick", "clocked", "once"])
    assert set(stored.values_list("name", "enabled", "total_run_count", "last_run_at")) == {
        ("entry", True, len(ticks), ticks[-1]),
        ("clocked", False, 1, at.clocked_time),
        ("once", False, 1, once.tick),
    }


def test_a_database_beat_fires_a_jobs_schedule(periodic_tasks, cluster, settings):
    jobs = {"results": {"task": "celery.backend_cleanup", "schedule": 1}}
    cluster.project.configure(INSTALLED_APPS=settings.INSTALLED_APPS, DISTLOCK_JOBS=jobs)
    (beat,) = cluster.start(0, scheduler=DATABASE_SCHEDULER)
    wait_until(lambda: len(cluster.sent("celery.backend_cleanup")) >= 2)
    stop(beat)
    assert "Sent results[" in beat.log.read_text()


def test_a_database_beat_can_start_before_its_database(periodic_tasks, cluster, store, settings):
    cluster.project.configure(INSTALLED_APPS=settings.INSTALLED_APPS)
    connection.close()
    store.server.stop()
    try:
        (beat,) = cluster.start(0, scheduler=DATABASE_SCHEDULER)
        wait_until(lambda: WAITING in beat.log.read_text())
    finally:
        store.server.start()
    wait_until(cluster.sent)
    stop(beat)


def test_a_sigterm_that_arrives_in_a_finalizer_still_stops_beat(cluster):
    (beat,) = cluster.start(0)
    (cluster.project.folder / "terminate").touch()
    assert beat.wait(30) == 0
    assert "Exception ignored" in beat.log.read_text()


def test_a_sigterm_that_arrives_in_a_finalizer_still_stops_a_workers_own_beat(cluster):
    (cluster.project.folder / "terminate").touch()
    scheduler = "--scheduler=django_distlock.beat.Scheduler"
    wait_until_ready(start_worker(cluster.project, "embedded", "-P", "solo", "-B", scheduler))
    ran = cluster.project.folder / "ran"
    wait_until(lambda: ran.exists() and not SchedulerRow.objects.exists())
