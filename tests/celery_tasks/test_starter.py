"""How a scheduler finds the broker, and what it does without one."""

import socket
from datetime import timedelta

import pytest
from celery import Celery

from django_distlock import single_instance
from django_distlock.celery.starter import QueueStarter
from django_distlock.jobs import ledger, owed
from django_distlock.models import OwedRun, Run
from django_distlock.scheduler.loop import CannotSend
from django_distlock.scheduler.sweep import Sweep
from django_distlock.scheduler.watch import CrashWatch
from tests.support.servers import HOST, Redis
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("sqlite")


@pytest.fixture
def port():
    """A socket that refuses connections, until a test makes it listen."""
    with socket.socket() as port:
        port.bind((HOST, 0))
        yield port


def url(port):
    return f"redis://{HOST}:{port}/9"


def sweep_one_call(*brokers):
    """Return what was sent."""
    sent, now = [], ledger.now()
    with Celery("starter", set_as_current=False, fixups=[], broker=list(brokers)) as app:

        @app.task(name="task", shared=False)
        @single_instance(name="job")
        def job(): ...

        owed.add("by hand", "job", "job", "the-id", now, now + timedelta(hours=1))
        starter = QueueStarter(sent.append, app)
        with starter.connection:
            Sweep(starter, CrashWatch()).run_once()
    return sent


def test_a_node_with_no_broker_claims_nothing(store, port):
    with pytest.raises(CannotSend, match="The broker"):
        sweep_one_call(url(port.getsockname()[1]))
    assert OwedRun.objects.values_list("tries", "not_before").get() == (0, 0)


def test_the_next_broker_is_tried(store, servers, port):
    sent = sweep_one_call(url(port.getsockname()[1]), url(servers.get(Redis).port))
    assert sent == ["Sent job[the-id] to its queue (by hand)."]


def test_a_message_is_sent_again_less_and_less_often():
    with Celery("starter", set_as_current=False, fixups=[]) as app:
        starter = QueueStarter(print, app)
    waits = [starter.time_to_start(OwedRun(tries=tries)) for tries in (0, 1, 4, 5, 5000)]
    assert waits == [30, 60, 480, 600, 600]
    # Those tries left no message in a queue, so the next is the first that may wait in one.
    assert starter.time_to_start(OwedRun(tries=3, reason="The broker: it is down")) == 30


def test_a_project_with_no_app_talks_to_no_broker(project, port):
    (project.folder / "plain").mkdir()
    (project.folder / "plain" / "__init__.py").touch()
    (project.folder / "plain" / "tasks.py").write_text(
        "from celery import shared_task\n"
        "from django_distlock import single_instance\n"
        "@shared_task\n"
        "@single_instance(schedule='1s')\n"
        "def job(): pass\n"
    )
    project.configure(INSTALLED_APPS=["django_distlock", "plain"])
    port.listen()
    port.setblocking(False)
    env = {"CELERY_BROKER_URL": url(port.getsockname()[1])}
    scheduler = project.start("django", "distlock", "scheduler", env=env)
    wait_until(Run.objects.filter(job="plain.tasks.job", status="succeeded").exists)
    scheduler.terminate()
    assert "a child process" in scheduler.communicate(timeout=30)[0]
    with pytest.raises(BlockingIOError):
        port.accept()
