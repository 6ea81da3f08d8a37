"""A beat and a worker of each version. Each beat sends to the other version's worker."""

import json
from datetime import datetime, timedelta

import pytest
from celery import Celery

from django_distlock.models import Run
from tests.support.celery_cluster import redis_broker, start_beat, start_worker, wait_until_ready
from tests.support.servers import Redis
from tests.support.waiting import TIMEOUT, wait_until

INTERVAL = timedelta(seconds=0.5)
OTHER = {"old": "new", "new": "old"}


class Cluster:
    def __init__(self, project, broker_url, prefix, envs):
        self.project, self.broker_url, self.envs = project, broker_url, envs
        self.queues = {version: f"{prefix}-{version}" for version in OTHER}
        project.configure(
            CELERY_BROKER_URL=broker_url,
            CELERY_IMPORTS=["tests.release.tasks"],
            CELERY_BEAT_SCHEDULE={"entry": {"task": "job", "schedule": INTERVAL.total_seconds()}},
        )

    def start_worker(self, version):
        options = "--pool=solo", f"--queues={self.queues[version]}"
        return start_worker(self.project, f"{version}-worker", *options, env=self.envs[version])

    def start_beat(self, version, **options):
        env = self.envs[version] | {"TEST_JOB_QUEUE": self.queues[OTHER[version]]}
        return start_beat(self.project, f"{version}-beat", env=env, **options)

    def send_job(self, sender, task_id):
        """Have that version's worker send the job to the other's."""
        with Celery(broker=self.broker_url, set_as_current=False, fixups=[]) as app:
            args = task_id, self.queues[OTHER[sender]]
            app.send_task("send_job", args, queue=self.queues[sender])

    def notes(self, file, **wanted):
        """The lines of "sent" or "ran" that have these values."""
        path = self.project.folder / file
        path.touch()
        notes = map(json.loads, path.read_text().split("\n")[:-1])
        return [note for note in notes if wanted.items() <= note.items()]

    def wait_for_ticks(self, count, **wanted):
        total = len(self.notes("sent", **wanted)) + count
        wait_until(lambda: len(self.notes("sent", **wanted)) >= total)

    def share_a_schedule(self, **options):
        """A rolling deploy: the old beat alone, then both, then the new one alone."""
        old_beat = self.start_beat("old", **options)
        wait_until_ready(old_beat)
        self.wait_for_ticks(1)
        new_beat = self.start_beat("new", **options)
        wait_until_ready(new_beat)
        self.wait_for_ticks(3)
        stop(old_beat)
        self.wait_for_ticks(2, node="new-beat")  # the first may be the old beat's, sent again
        stop(new_beat)

        # A beat that stalls in mid-publish has its tick sent again, under the same id.
        sent = {(note["fired_at"], note["id"]) for note in self.notes("sent")}
        ticks = [datetime.fromisoformat(fired_at) for fired_at, _ in sent]
        assert len(set(ticks)) == len(ticks)
        assert not any((tick - ticks[0]) % INTERVAL for tick in ticks), "two phases"
        return {task_id for _, task_id in sent}


def stop(process):
    process.terminate()
    process.wait(TIMEOUT)


@pytest.fixture
def cluster(store, project, servers, old_env, release_folder, pytestconfig):
    broker_url = redis_broker(servers.get(Redis).port)["CELERY_BROKER_URL"]
    cluster = Cluster(project, broker_url, store.prefix, {"old": old_env, "new": {}})
    yield cluster
    folders = {"old": release_folder, "new": pytestconfig.rootpath}
    for note in cluster.notes("sent") + cluster.notes("ran"):
        assert note["package"] == [str(folders[note["node"].split("-")[0]])]


def test_beats_and_workers_share_a_schedule_and_their_messages(cluster):
    workers = [cluster.start_worker(version) for version in OTHER]
    ticks = cluster.share_a_schedule()
    wait_until_ready(*workers)
    wait_until(lambda: {note["id"] for note in cluster.notes("ran")} >= ticks)
    assert {note["node"] for note in cluster.notes("ran")} == {"old-worker", "new-worker"}

    for sender, receiver in OTHER.items():
        task_id = f"from-{sender}"
        runs = Run.objects.filter(task_id=task_id).values_list("node", "status")
        cluster.send_job(sender, task_id)
        wait_until(runs.filter(status="succeeded").exists)
        (sent,) = wait_until(lambda task_id=task_id: cluster.notes("sent", id=task_id))
        assert sent["fired_at"]
        assert cluster.notes("ran", id=task_id, fired_at=sent["fired_at"])

        cluster.send_job(receiver, task_id)  # a second copy, for the version that has not run it
        wait_until(lambda runs=runs: runs.count() == 2)
        assert set(runs) == {(f"{receiver}-worker", "succeeded"), (f"{sender}-worker", "skipped")}

    ran = [note["id"] for note in cluster.notes("ran")]
    assert len(set(ran)) == len(ran)


@pytest.mark.stores("postgres")
def test_beats_share_an_entry_of_django_celery_beat(store, settings, project, cluster):
    settings.INSTALLED_APPS = [*settings.INSTALLED_APPS, "django_celery_beat"]
    store.empty()
    project.configure(
        INSTALLED_APPS=["django_distlock", "django_celery_beat"], CELERY_BEAT_SCHEDULE={}
    )
    from django_celery_beat.models import IntervalSchedule, PeriodicTask

    every = IntervalSchedule.objects.create(
        every=INTERVAL.microseconds, period=IntervalSchedule.MICROSECONDS
    )
    PeriodicTask.objects.create(name="entry", task="job", interval=every)
    assert cluster.share_a_schedule(scheduler="django_distlock.beat.database.DatabaseScheduler")
