"""The tasks of test_messages.py. They use only what 0.1 made public."""

from celery.signals import after_task_publish

from django_distlock import single_instance
from django_distlock.beat import Scheduler
from tests.release.program import note
from tests.support.celery_app import app


@app.task(name="plain")
@single_instance(name="plain")
def plain(*args):
    note(ran="plain", args=args)


@app.task(name="patient")
@single_instance(name="patient", on_busy="requeue")
def patient(*args):
    note(ran="patient", args=args)


@app.task(name="ticking")
@single_instance(name="ticking", once_per="1s")
def ticking(*args):
    note(ran="ticking", args=args)


@after_task_publish.connect
def note_a_publish(sender, headers, **kwargs):
    note(sent=sender, fired_at=headers.get("distlock_fired_at"))


def send(task, task_id, *args):
    app.tasks[task].apply_async(args, task_id=task_id)


def beat_once():
    app.conf.beat_schedule = {"entry": {"task": "ticking", "schedule": 3600, "args": ["beat"]}}
    scheduler = Scheduler(app)
    scheduler.tick()
    scheduler.close()
