import os
import signal
from itertools import pairwise

import pytest

from django_distlock.models import Run, SchedulerRow
from tests.support.app.models import Counter
from tests.support.celery_cluster import start_beat
from tests.support.rabbitmq import RabbitMQ
from tests.support.waiting import wait_until

from . import tasks
from .cluster import outcome, running_cluster

# The group is there so that RabbitMQ is started once.
pytestmark = [pytest.mark.stores("postgres"), pytest.mark.xdist_group("rabbitmq")]


@pytest.fixture
def workers(servers, tmp_path):
    url = servers.get(RabbitMQ).url
    with running_cluster(servers, tmp_path, ["prefork"], CELERY_BROKER_URL=url) as cluster:
        yield cluster


def test_redelivery_a_copy_and_beats(cluster, scene):
    message = cluster.signature(tasks.counting, scene.key)
    message.link(cluster.signature(tasks.callback, scene.key))
    result = message.freeze()
    message.apply_async()
    os.kill(scene.wait_for("start"), signal.SIGKILL)
    wait_until(lambda: scene.events() == ["start", "start"])
    message.apply_async()
    cluster.wait_for_requeues(result.id)
    scene.gate.set()
    wait_until(lambda: scene.statuses() == ["crashed", "succeeded", "skipped"])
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
