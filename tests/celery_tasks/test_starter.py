"""How a scheduler finds the broker, and what it does without one."""

import socket
from unittest import mock

import pytest
from celery import Celery
from kombu import Connection

from django_distlock import single_instance
from django_distlock.celery.messages import Copy
from django_distlock.celery.starter import QueueStarter
from django_distlock.errors import CannotSend
from django_distlock.models import Call, Run
from django_distlock.runs import calls, ledger, steps
from django_distlock.scheduler.sweep import Sweep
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
    sent = []
    with Celery("starter", set_as_current=False, fixups=[], broker=list(brokers)) as app:

        @app.task(name="task", shared=False)
        @single_instance(name="job")
        def job(): ...

        calls.add("tick", "job", "the-id", ledger.now(), key="job", **steps.due(0, 2**62))
        starter = QueueStarter(sent.append, app)
        with starter.connection:
            Sweep(starter).run_once()
    return sent


def test_a_node_with_no_broker_claims_nothing_and_says_why_the_tick_expired(store, port, caplog):
    with pytest.raises(CannotSend, match="The broker"):
        sweep_one_call(url(port.getsockname()[1]))
    assert Call.objects.values_list("tries", "due_at").get() == (0, 0)

    Call.objects.update(expires_at=1)
    assert sweep_one_call(url(port.getsockname()[1])) == []
    run = Run.objects.get()
    assert (run.status, "The broker" in run.reason) == ("skipped", True)
    assert "No scheduler" not in run.reason
    assert [r.levelname for r in caplog.records if run.reason in r.getMessage()] == ["WARNING"]


def test_the_next_broker_is_tried(store, servers, port):
    sent = sweep_one_call(url(port.getsockname()[1]), url(servers.get(Redis).port))
    assert sent == ["Sent job[the-id] to its queue (tick)."]


def test_a_message_is_sent_again_less_and_less_often(app):
    starter = QueueStarter(print, app)
    waits = [starter.time_to_start(Call(sends=n, recover=5000)) for n in (1, 2, 5, 6, 5000, 5001)]
    assert waits == [30, 60, 480, 600, 600, None]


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


def test_a_requeue_outlasts_the_time_that_kombu_gives_a_first_connection():
    with Celery("site", broker="memory://", set_as_current=False) as app:
        app.conf.broker_connection_timeout = 0.01
        connect, refusals = Connection._establish_connection, [OSError("refused")] * 2

        def refuse_at_first(connection):
            if refusals:
                raise refusals.pop()
            return connect(connection)

        with (
            mock.patch.object(Connection, "_establish_connection", refuse_at_first),
            mock.patch.object(Connection, "recoverable_connection_errors", (OSError,)),
        ):
            Copy("task", [], {}, {"task_id": "1", "queue": "requeued"}).send(app)
        with app.connection() as link:
            assert link.default_channel.basic_get("requeued").headers["id"] == "1"
