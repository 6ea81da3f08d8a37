"""What beats and workers of either version import. It must use only the package's public API."""

import json
import os
from pathlib import Path

from celery.signals import after_task_publish
from django.conf import settings

from django_distlock import single_instance
from tests.release.program import package_folders
from tests.support.celery_app import app

app.conf.task_routes = {"job": {"queue": os.environ.get("TEST_JOB_QUEUE", "celery")}}


def note(file, task_id, headers):
    line = {
        "node": settings.DISTLOCK_NODE,
        "package": package_folders(),
        "id": task_id,
        "fired_at": headers.get("distlock_fired_at"),
    }
    with Path(file).open("a") as lines:
        lines.write(json.dumps(line) + "\n")


@app.task(bind=True, name="job")
@single_instance(name="job", wait=30)
def job(self):
    note("ran", self.request.id, self.request.headers)


@app.task(name="send_job")
def send_job(task_id, queue):
    job.apply_async(task_id=task_id, queue=queue)


@after_task_publish.connect
def note_a_publish(sender, headers, **kwargs):
    if sender == "job":
        note("sent", headers["id"], headers)
