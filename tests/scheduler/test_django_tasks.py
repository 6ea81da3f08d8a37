"""Tasks of `django.tasks`, or of its backport, with a real database worker."""

import re

import pytest
from django.db import connection

from django_distlock.models import Run
from tests.scheduler.conftest import open_calls, statuses
from tests.support.waiting import wait_until

TASKS = """
import functools
from django.utils import timezone
from django_distlock import add_schedule
try:
    from django.tasks import task
except ImportError:
    from django_tasks import task

@task(queue_name="night", priority=7, takes_context=True)
@due(retries=1, retry_delay=0, recover=1)
def nightly(context):
    note("nightly", attempt=context.attempt)
    if current_run().number == 1:
        raise OSError("The API is down.")
    if current_run().number == 2:
        os.kill(os.getpid(), signal.SIGKILL)

@task
@single_instance(name="report", key="report:{customer}", on_busy="requeue")
async def report(customer, secret):
    note("report", customer=customer)

def monitored(function):
    return functools.wraps(function)(lambda: function())

@task
@monitored
@single_instance(name="takes_no_keyword", schedule="3650d")
def takes_no_keyword(): ...

@task(backend="immediate")
@due()
def local():
    note("local")
    add_schedule("42", report, timezone.now(), args=[42], kwargs={"secret": "hush"})
"""
SETTINGS = """
import django
INSTALLED_APPS += ["django_tasks_db"]
tasks = "django.tasks" if django.VERSION >= (6,) else "django_tasks"
TASKS = {
    "default": {"BACKEND": "django_tasks_db.DatabaseBackend", "QUEUES": ["default", "night"]},
    "immediate": {"BACKEND": f"{tasks}.backends.immediate.ImmediateBackend"},
}
"""


def enqueued():
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT queue_name, priority FROM django_tasks_database_dbtaskresult ORDER BY 1"
        )
        return cursor.fetchall()


@pytest.mark.stores("sqlite")
def test_a_task_goes_through_its_queue_and_keeps_its_tick_retries_and_recovery(site):
    with (site.folder / "site_settings.py").open("a") as settings:
        settings.write(SETTINGS)
    site.due(TASKS)
    assert site.manage("migrate", "django_tasks_database").wait(60) == 0
    scheduler = site.scheduler(same_host=True)
    wait_until(lambda: re.search(r"takes_no_keyword .* a child process", site.output()))
    wait_until(lambda: enqueued() == [("default", 0), ("night", 7)])
    assert [note.what for note in site.notes(None)] == ["local"]

    work = ("db_worker", "--queue-name=*", "--interval=0.1", "--no-startup-delay", "--no-reload")
    workers = [site.manage(*work, node="worker", same_host=True)]
    workers[0].wait(60)
    workers.append(site.manage(*work, node="worker", same_host=True))
    wait_until(lambda: statuses("nightly") == ["retried", "crashed", "succeeded"])
    wait_until(lambda: not open_calls())

    nights = site.notes("nightly")
    assert [note.pid for note in nights] == [workers[0].pid, workers[0].pid, workers[1].pid]
    assert len({note.tick for note in nights} - {"None"}) == 1
    assert enqueued() == [("default", 0), *[("night", 7)] * 3]
    assert [(note.customer, note.node) for note in site.notes("report")] == [(42, "worker")]
    assert Run.objects.get(job="report").tick
    assert site.notes("local")[0].pid not in (scheduler.pid, *(each.pid for each in workers))
    assert "hush" not in site.output()
