import logging

import pytest
from celery import Celery
from django_tasks import task
from huey import MemoryHuey

from django_distlock import LockBusy
from tests.support.app.models import Counter

from . import tasks
from .scene import Scene

pytestmark = pytest.mark.stores("postgres")


@pytest.fixture
def eager():
    with Celery(set_as_current=False, fixups=[], broker="memory://") as app:
        app.conf.task_always_eager = True
        yield lambda task, *args: app.tasks[task.name].delay(*args)


def test_an_eager_task_skips_or_raises_when_busy(eager, scene, node):
    scene.gate.set()
    lease = node().acquire(scene.key)
    assert eager(tasks.skipping, scene.key).get() is None
    assert isinstance(eager(tasks.requeuing, scene.key).result, LockBusy)
    lease.release()
    assert eager(tasks.requeuing, scene.key).get() == "done"
    assert scene.events() == ["start", "end"]


@pytest.mark.parametrize("task", [tasks.retrying, tasks.autoretrying], ids=lambda t: t.__name__)
def test_eager_retries_run_on_the_first_tick(eager, scene, task):
    assert eager(task, scene.key).get() == "done"
    assert eager(task, scene.key).get() is None
    assert scene.statuses()[2:] == ["succeeded", "skipped"]


def test_an_eager_retry_is_recorded_as_one(eager, scene):
    assert eager(tasks.retrying, scene.key).get() == "done"
    assert scene.statuses() == ["retried", "retried", "succeeded"]


def test_an_eager_retry_rolls_back(eager, scene):
    scene.gate.set()
    assert eager(tasks.retrying_after_work, scene.key).get() == "done"
    assert Counter.read() == 1


@task
@tasks.per_scene(once_per=tasks.CENTURY)
def django_task(key):
    return Scene(key).work()


@task
@tasks.per_scene(once_per=tasks.CENTURY)
async def async_django_task(key):
    return Scene(key).work()


@task(takes_context=True)
@tasks.per_scene(once_per=tasks.CENTURY)
def django_task_with_context(context, key):
    return Scene(key).work()


@pytest.mark.parametrize("job", [django_task, async_django_task, django_task_with_context])
def test_django_tasks(scene, node, job):
    scene.gate.set()
    lease = node().acquire(scene.key)
    assert job.enqueue(scene.key).return_value is None
    lease.release()
    assert job.enqueue(scene.key).return_value == "done"
    assert job.enqueue(scene.key).return_value is None
    assert scene.statuses() == ["skipped", "succeeded", "skipped"]


def test_hueys_retry_of_a_used_tick_is_skipped_aloud(scene, caplog):
    huey = MemoryHuey()

    @huey.task(retries=1)
    @tasks.per_scene(once_per=tasks.CENTURY)
    def failing(key):
        raise ValueError("The real error.")

    failing(scene.key)
    while message := huey.dequeue():
        huey.execute(message)
    assert scene.statuses() == ["failed", "skipped"]
    ours = [r for r in caplog.records if r.name == "django_distlock" and r.levelno > logging.INFO]
    assert [record.levelname for record in ours] == ["ERROR", "WARNING"]
    assert "The real error." in ours[0].getMessage()
    assert "That run failed." in ours[1].getMessage()
