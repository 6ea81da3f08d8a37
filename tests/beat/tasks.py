"""What the tests' beats and workers import: a task, a wrong clock, and traps."""

import os
import signal
import time
from pathlib import Path

import time_machine
from celery.signals import before_task_publish

from django_distlock import single_instance
from tests.support.celery_app import app

if skew := float(os.environ.get("TEST_SKEW", "0")):
    time_machine.travel(time.time() + skew).start()


@app.task(bind=True, name="tick")
@single_instance(wait=30)
def tick(self):
    with Path("ran").open("a") as file:
        print(self.request.headers["distlock_fired_at"], file=file)


@before_task_publish.connect
def spring_a_trap(headers, **kwargs):
    """A file named after a signal sends it to one beat, between its claim and its publish."""
    for number in (signal.SIGSTOP, signal.SIGKILL):
        try:
            Path(number.name).unlink()
        except FileNotFoundError:
            continue
        Path("note").write_text(f"{os.getpid()} {headers['distlock_fired_at']}")
        Path("note").rename(f"{number.name}.sprung")
        os.kill(os.getpid(), number)
        return


class SendsSigterm:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)


@before_task_publish.connect
def terminate_in_a_finalizer(**kwargs):
    """The signal's handler runs inside `__del__`, as it may in that of Celery's `AsyncResult`."""
    if Path("terminate").exists():
        Path("terminate").unlink()
        SendsSigterm()
