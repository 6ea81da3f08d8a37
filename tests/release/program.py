"""What a process of any version does. At its top, it must import only what 0.1 made public.

As a program, it serves pickled calls on its standard input and output, one at a time.
"""

import io
import json
import os
import pickle
import signal
import sys
import traceback
from contextlib import suppress
from pathlib import Path

import django
from django.apps import apps
from django.conf import settings
from django.core.management import call_command
from django.db import connection, transaction
from django.utils.module_loading import import_string

import django_distlock
from django_distlock import Lock, LockBusy, single_instance, transaction_lock

leases = {}
transactions = []
bodies = []


def package_folders():
    """Where the package's modules came from. An editable install could supply a missing one."""
    folders = set()
    for name, module in list(sys.modules.items()):
        if name.split(".")[0] == "django_distlock":
            path = Path(module.__file__)
            folders.add(str(path.parents[name.count(".") + (path.stem == "__init__")]))
    return sorted(folders)


def note(**values):
    """Add a line to `site.notes()`."""
    values |= {"node": settings.DISTLOCK_NODE, "pid": os.getpid(), "package": package_folders()}
    with Path("notes").open("a") as lines:
        lines.write(json.dumps(values, default=str) + "\n")


def call(path, *args):
    """Call a function whose module the test itself must not import, since it declares jobs."""
    return import_string(f"tests.release.{path}")(*args)


def acquire(name, wait=0, permits=None):
    """Return (epoch, token), or None if the lock is busy."""
    lock = django_distlock.Semaphore(name, permits, wait=wait) if permits else Lock(name, wait=wait)
    try:
        lease = leases[name] = lock.acquire()
    except LockBusy:
        return None
    return lease.epoch, lease.token


def holds(name):
    return not leases[name].lost


def release(name):
    leases.pop(name).release()


def begin_with_row_lock(name):
    """Leave a transaction open with the lock, and return True. Return False if it is busy."""
    block = transaction.atomic()
    block.__enter__()
    try:
        with transaction_lock(name, wait=0):
            transactions.append(block)
    except LockBusy:
        block.__exit__(*sys.exc_info())
        return False
    return True


def commit():
    transactions.pop().__exit__(None, None, None)


def run_job(name, **options):
    """Return whether it ran."""
    before = times_run(name)
    single_instance(name=name, **options)(lambda: bodies.append(name))()
    return times_run(name) > before


def times_run(name):
    """How often this process has begun the job's body, even in a call that then raised."""
    return bodies.count(name)


def fail_job(name):
    @single_instance(name=name)
    def job():
        raise KeyError("no such price: 5 €")

    try:
        job()
    except KeyError:
        return


def release_in_a_job(name):
    with suppress(django_distlock.LockLost):
        single_instance(name=name)(lambda: manage("distlock", "release", name, "--reason=Stuck."))()


def start_beat_entry():
    from celery import Celery

    from django_distlock.beat import Scheduler

    with Celery("release", broker="memory://", set_as_current=False) as app:
        app.conf.beat_schedule = {"entry": {"task": "tick", "schedule": 3600}}
        scheduler = Scheduler(app)
        scheduler.tick()
        scheduler.close()


def manage(*args):
    """Return the command's output."""
    output = io.StringIO()
    call_command(*args, stdout=output)
    return output.getvalue()


def manage_until_killed(before, *args):
    """The process is killed just before it sends a statement that has the text `before`."""

    def send_or_die(send, sql, params, *rest):
        if before in f"{sql} {params}":
            os.kill(os.getpid(), signal.SIGKILL)
        return send(sql, params, *rest)

    with connection.execute_wrapper(send_or_die):
        manage(*args)


def report(subcommand):
    return json.loads(manage("distlock", subcommand, "--json"))


def rows(model, *columns):
    """The table's rows, in these columns or else in all that this version knows."""
    return list(apps.get_model("django_distlock", model).objects.order_by("pk").values(*columns))


def update(model, where, **values):
    """Move a stored time. Return how many rows matched."""
    return apps.get_model("django_distlock", model).objects.filter(**where).update(**values)


def serve():
    replies, sys.stdout = sys.stdout.buffer, sys.stderr
    django.setup()
    while sys.stdin.buffer.peek(1):
        function, args, kwargs = pickle.load(sys.stdin.buffer)
        try:
            reply = function(*args, **kwargs), None
        except (Exception, SystemExit):
            reply = None, traceback.format_exc()
        replies.write(pickle.dumps(reply))
        replies.flush()


if __name__ == "__main__":
    serve()
