"""Tasks that write down each delivery of their message."""

import os
import pickle
import signal
import time
from pathlib import Path

from celery import shared_task
from celery.exceptions import Reject
from celery.signals import before_task_publish, task_prerun

from django_distlock import single_instance

from .scene import Scene

NODE = os.environ.get("TEST_NODE")


def deliveries(key):
    """What workers saw of each delivery, oldest first."""
    return [pickle.loads(path.read_bytes()) for path in sorted(Path(key).glob("*.seen"))]


@task_prerun.connect
def write_down(task, args, **kwargs):
    if task.name.startswith(__name__) and task.name != errback.name:
        seen = {**vars(task.request), "node": NODE}
        draft = Path(args[0], f"{time.time_ns()}-{os.getpid()}")
        draft.write_bytes(pickle.dumps(seen))
        draft.rename(draft.with_suffix(".seen"))


@before_task_publish.connect
def name_the_sender(sender, headers, **kwargs):
    """As tracing and tenant packages do."""
    if sender.startswith(__name__):
        headers["sender"] = NODE


def crash_once(key, kill=False):
    scene = Scene(key)
    scene.note("start")
    if scene.events().count("start") > 1:
        return "done"
    if kill:
        os.kill(os.getpid(), signal.SIGKILL)
    raise Reject(requeue=True)  # without acks_late it is a crash, and a quicker one


def job(**options):
    return single_instance(key="{key}", on_busy="requeue", **options)


@shared_task
@job()
def waiting(key, *args):
    return Scene(key).work()


@shared_task
@job(recover=1)
def dying(key, *args, kill=False):
    return crash_once(key, kill)


@shared_task(time_limit=500, compression="bzip2", ignore_result=True, expires=900)
@job(recover=1)
def routed(key):
    return crash_once(key)


@shared_task
def errback(request, error, traceback, key):
    Scene(key).note(f"errback {request.id} {request.headers.get('tenant')}")
