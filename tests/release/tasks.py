"""The jobs of test_calls.py. They use only what 0.2.0 made public.

A scheduler of the release cannot start a job that has `nodes=NEW`, and so leaves its call waiting.
"""

import os
import signal
import threading

from celery.signals import after_task_publish
from django.conf import settings

from django_distlock import current_run, send_once, single_instance
from tests.release.program import manage, note
from tests.support.celery_app import app

NEW = ["new"]
DAILY = settings.TEST_DAILY
IS_OLD = settings.DISTLOCK_NODE == "old"


def work(*args, **kwargs):
    run = current_run()
    note(job=run.job, tick=run.tick and run.tick.timestamp(), args=repr((args, kwargs)))


def work_until_killed(*args, **kwargs):
    work(*args, **kwargs)
    if IS_OLD:
        threading.Event().wait()


@single_instance(name="tick", schedule=DAILY, nodes=NEW)
def tick():
    work()


@single_instance(name="long tick", schedule="3650d", nodes=NEW)  # it began before the retention
def long_tick():
    work()


@single_instance(name="by hand", nodes=NEW)
def by_hand():
    work()


@single_instance(name="found dead", schedule=DAILY, recover=1)
def found_dead():
    work()
    if IS_OLD:
        manage("distlock", "pin", "found dead", *NEW)
        os.kill(os.getpid(), signal.SIGKILL)


@single_instance(name="killed", schedule=DAILY, recover=1)
def killed():
    work_until_killed()


@single_instance(name="spent", schedule=DAILY, recover=1)
def spent():
    work_until_killed()


@app.task(name="queued tick")
@single_instance(name="queued tick", schedule=DAILY)
def queued_tick():
    work()


@app.task(name="lost tick", queue="nobody reads this" if IS_OLD else None)
@single_instance(name="lost tick", schedule=DAILY)
def lost_tick():
    work()


@app.task(name="task by hand")
@single_instance(name="task by hand")
def task_by_hand():
    work()


@app.task(name="message")
@single_instance(name="message", key="order:{order}", on_busy="skip", once_per=DAILY, recover=1)
def message(order, **kwargs):
    work_until_killed(order, **kwargs)
    return order


@app.task(name="callback")
@single_instance(name="callback")
def callback(result):
    work(result)


@app.task(name="burst")
@single_instance(name="burst", key="product:{product}", on_busy="requeue")
def burst(product, saved_by):
    work(product, saved_by)


@after_task_publish.connect
def note_a_publish(sender, **kwargs):
    note(sent=sender)


def send_message(queue, fired_at, kwargs):
    headers = {"distlock_fired_at": fired_at.isoformat()}
    message.apply_async([7], kwargs, queue=queue, headers=headers, link=callback.s())


def send_burst(saved_by):
    return send_once(burst.s(7, saved_by)).id


def press_run_now(name):
    """What the admin of 0.2.0 does. These are its internals, so only it may call this."""
    from django_distlock.models import Job
    from django_distlock.operations.by_hand import request
    from django_distlock.operations.declared import declarations

    job, _ = Job.objects.get_or_create(name=name)
    assert request(job, declarations()[name], actor="ops")


def miss_ticks(names):
    """Make it look as if no scheduler has ever fired these. This too is for 0.2.0 only."""
    from django_distlock.scheduling.scheduler import schedule_id

    from django_distlock.models import BeatEntry

    for name in names:
        BeatEntry.objects.create(id=schedule_id(name), name=name, tick=0, seen_at=0)
