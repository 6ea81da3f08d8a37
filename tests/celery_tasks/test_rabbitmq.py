import os
import signal
from itertools import pairwise

import pytest

from django_distlock import Lock
from django_distlock.models import Run, SchedulerRow
from tests.support.app.models import Counter
from tests.support.celery_cluster import start_beat
from tests.support.rabbitmq import RabbitMQ
from tests.support.waiting import wait_until

from . import tasks
from .cluster import outcome, running_cluster

# The group is there so that RabbitMQ is started once.
pytestmark = [pytest.mark.stores("postgres"), pytest.mark.xdist_group("clusters")]


@pytest.fixture
def workers(request, servers, tmp_path):
    pool, settings = getattr(request, "param", ("prefork", {}))
    url = servers.get(RabbitMQ).url
    with running_cluster(servers, tmp_path, [pool], CELERY_BROKER_URL=url, **settings) as cluster:
        yield cluster


def test_requeue_redelivery_a_copy_and_beats(cluster, scene):
    with Lock(scene.key):
        options = {"queue": "prefork-too", "priority": 6}
        requeued = cluster.send(tasks.describing, scene.key, headers={"tenant": "a"}, **options)
        cluster.wait_for_requeues(requeued.id)
    assert outcome(requeued).items() >= {"id": requeued.id, "retries": 0, **options}.items()

    message = cluster.signature(tasks.counting, scene.key)
    message.link(cluster.signature(tasks.callback, scene.key))
    result = message.freeze()
    message.apply_async()
    os.kill(scene.wait_for("start"), signal.SIGKILL)
    wait_until(lambda: scene.events() == ["start", "start"])
    message.apply_async()
    cluster.wait_for_requeues(result.id)
    scene.gate.set()
    wait_until(lambda: scene.statuses() == ["succeeded", "crashed", "succeeded", "skipped"])
    scene.wait_for("callback done")
    assert outcome(result) == "done"
    assert scene.events() == ["start", "start", "end", "callback done"]
    assert Counter.read() == 1

    entry = {"task": tasks.each_second.name, "schedule": 1, "args": [scene.key]}
    cluster.project.configure(CELERY_BEAT_SCHEDULE={"entry": entry})
    beats = [start_beat(cluster.project, f"beat-{number}") for number in range(3)]
    runs = Run.objects.filter(job=entry["task"], status="succeeded").order_by("tick")
    wait_until(lambda: SchedulerRow.objects.count() == len(beats), timeout=90)
    wait_until(lambda: runs.count() >= 2)
    before = runs.count()
    beats[0].kill()
    wait_until(lambda: runs.count() >= before + 5)
    ticks = list(runs.values_list("tick", flat=True))[before - 1 : before + 3]
    assert [(later - tick).total_seconds() for tick, later in pairwise(ticks)] == [1, 1, 1]


QUORUM = {
    "CELERY_TASK_DEFAULT_QUEUE": "threads",
    "CELERY_TASK_DEFAULT_QUEUE_TYPE": "quorum",
    "CELERY_TASK_DEFAULT_EXCHANGE": "topics",
    "CELERY_TASK_DEFAULT_EXCHANGE_TYPE": "topic",
    "CELERY_BROKER_TRANSPORT_OPTIONS": {"confirm_publish": True},
}


@pytest.mark.parametrize("workers", [("threads", QUORUM)], ids=["quorum"], indirect=True)
def test_requeue_on_a_quorum_queue_with_a_topic_exchange(cluster, scene):
    with Lock(scene.key):
        result = cluster.send(tasks.describing, scene.key, headers={"tenant": "a"})
        # By the fifth, a routing key that kept each delay's prefix would be too long for AMQP.
        wait_until(lambda: result.ready() or cluster.log().count(f"[{result.id}] for ") >= 5)
    described = outcome(result)
    assert isinstance(described, dict), described
    assert described["queue"].endswith(".threads")
    assert scene.statuses() == ["succeeded"]
