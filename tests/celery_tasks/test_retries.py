"""`retries`, `expires` and stored schedules of a task. The test is the scheduler and the worker."""

import os
from datetime import timedelta
from unittest.mock import Mock

import pytest
from billiard.einfo import ExceptionInfo
from celery.exceptions import Ignore, Reject, SoftTimeLimitExceeded, WorkerLostError

from django_distlock import add_schedule, current_run, remove_schedule, single_instance
from django_distlock.celery import FIRED_AT
from django_distlock.celery.outcomes import RecoveringRequest
from django_distlock.celery.starter import QueueStarter
from django_distlock.checks import check_jobs
from django_distlock.models import Call, Run
from django_distlock.runs import ledger
from django_distlock.scheduler.stored import StoredSchedules

from .delivery import deliver
from .test_calls import DAY, declare, events, let_pass, statuses, sweep, take_for_dead, warnings  # noqa: F401

# ruff: noqa: F811
pytestmark = [pytest.mark.stores("sqlite"), pytest.mark.usefixtures("store")]


def ending(*ends):
    """A body that raises or returns each of these in turn."""
    mock = Mock(side_effect=ends)
    return lambda *args: mock()


def next_message(app):
    let_pass(3600)
    [message] = sweep(app)
    return message


def fire_stored(app):
    stored = StoredSchedules(QueueStarter(print, app).jobs)
    stored.look()
    stored.fire()


@pytest.mark.parametrize("last", ["done", KeyError()], ids=["mends", "fails"])
def test_celery_hears_only_of_the_last_run(app, declare, events, last):
    result = declare(ending(OSError, OSError, last), retries=2).linked("hunter2")
    [message] = app.sent()
    for _ in range(2):
        assert isinstance(deliver(app, message), Ignore)
        assert (sweep(app), events) == ([], [])
        message = next_message(app)
        assert (message.headers["id"], message.payload[0]) == (result.id, ["hunter2"])
    assert repr(deliver(app, message)) == repr(last)
    heard = [each.headers["task"] for each in app.sent()] + events
    assert heard == ["callback" if last == "done" else "errback KeyError"]
    assert statuses() == ["retried", "retried", "succeeded" if last == "done" else "failed"]
    assert Call.objects.values_list("state", "payload").get() == ("done", "")


def test_a_copy_of_the_message_does_not_cut_the_wait_short(app, declare):
    declare(ending(OSError, "done"), retries=1).delay()
    [message] = app.sent()
    for _ in range(2):
        assert isinstance(deliver(app, message), Ignore)
    assert (statuses(), app.sent()) == (["retried", "skipped"], [])
    assert deliver(app, next_message(app)) == "done"


@pytest.mark.parametrize("error", [SoftTimeLimitExceeded, Reject])
def test_a_time_limit_or_a_rejection_is_not_retried(app, declare, error):
    declare(ending(error), retries=1).delay()
    assert isinstance(deliver(app, *app.sent()), error)
    let_pass(3600)
    assert (statuses(), sweep(app)) == (["failed"], [])


def test_a_retry_that_never_starts_fails_the_task_once(app, declare, events, caplog):
    declare(ending(OSError), retries=1).linked()
    deliver(app, *app.sent())
    stuck = next_message(app)
    let_pass(2 * DAY)
    assert sweep(app) == []
    assert isinstance(deliver(app, stuck), Ignore)
    assert events == ["errback LockError"]
    errors = [record.getMessage() for record in caplog.records if record.levelname == "ERROR"]
    assert any("It was to be retried, but could not start in time" in each for each in errors)


def test_a_death_just_after_the_error_leaves_the_outcome_to_the_retry(app, declare, events):
    declare(ending(OSError, "done"), retries=1).linked()
    [message] = app.sent()
    request = RecoveringRequest(message, app=app)
    request.worker_pid = os.getpid()
    deliver(app, message)
    try:
        raise WorkerLostError
    except WorkerLostError:  # as the pool tells the worker
        request.on_failure(ExceptionInfo())
    assert (deliver(app, next_message(app)), events) == ("done", [])


def test_the_error_of_a_run_that_was_taken_for_dead_cancels_its_recovery(app, declare):
    def body():
        if current_run().retries:
            return "done"
        take_for_dead()
        recoveries.extend(sweep(app))
        raise OSError

    recoveries = []
    declare(body, retries=1, recover=1).delay()
    deliver(app, *app.sent())
    assert isinstance(deliver(app, *recoveries), Ignore)
    assert deliver(app, next_message(app)) == "done"


def test_celerys_own_retry_uses_up_none(app, declare):
    def body():
        if not task.request.retries:
            raise task.retry(countdown=0)
        return 1 / (current_run().retries - 1)

    task = declare(body, retries=1, once_per="1d", expires="1h")
    task.delay()
    for _ in range(2):
        deliver(app, *app.sent())
    assert deliver(app, next_message(app)) == 1
    assert statuses() == ["retried", "retried", "succeeded"]
    assert Run.objects.values("tick").distinct().count() == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"autoretry_for": [OSError]}, "both autoretry_for"), ({"serializer": "pickle"}, "'pickle'")],
)
def test_a_task_that_cannot_have_retries_never_runs(app, declare, events, options, cause):
    task = declare(lambda: events.append("start"), options, retries=1)
    task.apply_async(serializer="json")
    assert cause in str(deliver(app, *app.sent()))
    assert (statuses(), events, app.sent()) == (["failed"], [], [])


def test_autoretry_for_with_retries_fails_a_check(app):
    for name, retries, errors in [("both", 1, [OSError]), ("ours", 1, []), ("its", 0, [OSError])]:

        def body(self): ...

        job = single_instance(name=name, retries=retries)(body)
        app.task(name=name, bind=True, shared=False, lazy=False, autoretry_for=errors)(job)
    found = [each.msg.split()[0] for each in check_jobs() if each.id == "django_distlock.E017"]
    assert [name for name in found if name in ("both", "ours", "its")] == ["both"]


def test_an_eager_task_is_a_direct_call(app, declare):
    result = declare(ending(OSError), retries=1).apply()
    assert (result.state, statuses(), Call.objects.count()) == ("FAILURE", ["failed"], 0)


@pytest.mark.parametrize(("minutes", "value"), [(9, "done"), (11, None)])
def test_a_message_expires_from_when_it_was_due(app, declare, caplog, minutes, value):
    due = ledger.now() - timedelta(minutes=minutes)
    declare(lambda: "done", expires="10m").apply_async(headers={FIRED_AT: due.isoformat()})
    assert deliver(app, *app.sent()) == value
    assert Run.objects.get().dropped == (value is None) == bool(warnings(caplog))


def test_a_stored_call_that_waits_in_the_queue_expires_once(app, declare, events, caplog):
    task = declare(lambda: events.append("start"), expires="10m")
    add_schedule("once", task, ledger.now())
    fire_stored(app)
    [message] = sweep(app)
    let_pass(601)
    deliver(app, message)
    assert (sweep(app), events, statuses(), len(warnings(caplog))) == ([], [], ["skipped"], 1)


def test_a_stored_schedule_gives_a_bound_task_its_arguments_and_shows_none(app, declare, caplog):
    def body(self, customer, password):
        if not current_run().retries:
            raise OSError
        return self.name, customer, password, str(current_run().tick.tzinfo)

    caplog.set_level("DEBUG")
    task = declare(body, {"bind": True}, key="c:{customer}", on_busy="requeue", retries=1)
    given = {"args": [7], "kwargs": {"password": "hunter2"}, "timezone": "Asia/Tokyo"}
    add_schedule("seven", task, ledger.now() - timedelta(days=1), **given)
    fire_stored(app)
    [first] = sweep(app)
    deliver(app, first)
    second = next_message(app)
    assert deliver(app, second) == ("job", 7, "hunter2", "Asia/Tokyo")
    assert set(Run.objects.values_list("key", "schedule")) == {("c:7", "seven")}
    ours = [record.getMessage() for record in caplog.records if record.name == "django_distlock"]
    shown = first.headers, second.headers, ours, *Run.objects.values(), *Call.objects.values()
    assert "hunter2" not in str(shown)


def test_the_message_of_a_schedule_that_is_removed_does_not_run(app, declare, events):
    add_schedule("once", declare(lambda: events.append("start")), ledger.now())
    fire_stored(app)
    [message] = sweep(app)
    remove_schedule("once")
    deliver(app, message)
    assert (events, sweep(app)) == ([], [])
