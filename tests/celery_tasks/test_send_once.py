from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from django.db import connections, transaction
from django.db.models import F
from kombu.exceptions import OperationalError

from django_distlock import LockBusy, send_once, single_instance
from django_distlock.models import Call, Job, Run
from django_distlock.testing import in_memory
from tests.support.waiting import TIMEOUT

from .delivery import deliver
from .tasks import per_scene


def nothing():
    pass


@pytest.fixture
def reindex(app):
    @app.task(bind=True, autoretry_for=(KeyError,), expires=1, shared=False)
    @per_scene(name="reindex")
    def reindex(self, key, note=""):
        return note

    return reindex


@pytest.mark.each_vendor
def test_a_burst_sends_one_message_for_each_key(store, app, reindex, monkeypatch):
    # A caller that tires of waiting for a stalled sender sends a second message, by design.
    monkeypatch.setattr("django_distlock.celery.send_once._SENDER_WAIT", TIMEOUT)

    def save(number):
        try:
            return send_once(reindex.s(key="a", note=number), countdown="1m").id
        finally:
            connections.close_all()

    with ThreadPoolExecutor(4) as threads:
        ids = set(threads.map(save, range(40)))
    ids |= {send_once(reindex.s("a")).id, send_once(reindex.s("A")).id}

    first, second = app.sent()
    assert ids == {first.headers["id"], second.headers["id"]}
    assert first.payload[1]["note"] < 4
    assert (bool(first.headers["eta"]), first.headers["expires"]) == (True, None)


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize("paused", [False, True], ids=["run", "skip"])
def test_a_run_or_a_skip_ends_the_burst(store, app, reindex, paused):
    Job.objects.create(name="reindex", paused=paused)
    first = send_once(reindex.s("a"))
    deliver(app, *app.sent())
    assert Run.objects.get().status == ("skipped" if paused else "succeeded")
    assert send_once(reindex.s("a")).id != first.id
    assert len(app.sent()) == 1


@pytest.mark.stores("sqlite")
def test_a_lost_message_is_given_up_five_minutes_after_its_countdown(store, app, reindex):
    lost = send_once(reindex.s("a"), countdown=60)
    Call.objects.update(fired_at=F("fired_at") - 330_000_000)
    assert send_once(reindex.s("a")).id == lost.id
    Call.objects.update(fired_at=F("fired_at") - 31_000_000)
    assert send_once(reindex.s("a")).id != lost.id


@pytest.mark.stores("sqlite", "postgres")
def test_in_a_transaction_it_acts_at_the_commit(store, app, reindex):
    with transaction.atomic():
        send_once(reindex.s("rolled back"))
        transaction.set_rollback(True)
    with transaction.atomic():
        assert [send_once(reindex.s("a")) for _ in range(2)] == [None, None]
        assert app.sent() == []
    assert [message.payload[0] for message in app.sent()] == [["a"]]


@pytest.mark.stores("sqlite")
def test_a_failed_publish_starts_no_burst(store, app, reindex):
    broker_is_down = mock.patch.object(app, "send_task", side_effect=OperationalError)
    with broker_is_down, pytest.raises(OperationalError):
        send_once(reindex.s("a"))
    send_once(reindex.s("a"))
    assert len(app.sent()) == 1


@pytest.mark.stores("postgres", "redis")
def test_in_an_outage_it_sends_anyway_and_says_so(store, app, reindex, caplog):
    store.server.kill()
    send_once(reindex.s("a"))
    assert len(app.sent()) == 1
    assert "may be sent more than once" in caplog.text


@pytest.mark.stores("redis")
def test_the_ledger_alone_gathers_a_burst(store, app, reindex):
    store.server.kill()
    assert send_once(reindex.s("a")).id == send_once(reindex.s("a")).id


@pytest.mark.stores("sqlite")
def test_an_eager_task_runs_once_and_its_error_is_the_callers(store, app):
    app.conf.update(task_always_eager=True, task_eager_propagates=True)

    @app.task(shared=False)
    @single_instance(name="eager")
    def eager():
        raise LockBusy("of a lock that the task wanted")

    with pytest.raises(LockBusy):
        send_once(eager.s())
    assert (Run.objects.count(), Call.objects.count()) == (1, 0)


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize("retries", [{}, {"autoretry_for": (KeyError,)}], ids=["plain", "retries"])
def test_a_bound_task_of_distlock_jobs_has_its_own_keys(store, app, settings, retries):
    @app.task(name="theirs", bind=True, shared=False, **retries)
    def task(self, pk):
        pass

    settings.DISTLOCK_JOBS = {"job": {"task": "theirs", "key": "p:{pk}", "on_busy": "skip"}}
    ids = [send_once(call).id for call in (task.s(1), task.s(pk=1), task.s(2))]
    assert ids[0] == ids[1] != ids[2]


@in_memory()
def test_in_memory_every_call_sends(app, reindex):
    assert send_once(reindex.s("a")).id != send_once(reindex.s("a")).id


@pytest.mark.parametrize("option", [{"once_per": 5}, {"min_interval": 5}, {"audit": False}])
def test_a_job_that_may_not_run_is_refused(app, option):
    task = app.task(name="t", shared=False)(single_instance(name="t", **option)(nothing))
    with pytest.raises(ValueError, match=next(iter(option))):
        send_once(task.s())


def test_what_is_no_call_of_a_job_is_refused(app, reindex):
    plain = app.task(name="plain", shared=False)(nothing)
    for mistake, cause in [
        (plain.s(), "plain has none"),
        (app.signature("unknown"), "unknown has none"),
        (reindex.s("a") | reindex.s(), "has none"),
        (reindex, "signature"),
        (reindex.s(), "key"),
        (reindex.s("a").set(countdown=5), "countdown="),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            send_once(mistake)
    with pytest.raises(ValueError, match="countdown"):
        send_once(reindex.s("a"), countdown=-1)
