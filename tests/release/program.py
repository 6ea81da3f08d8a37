"""What a process of either version does. It must import nothing but the package's public API.

As a program, it serves pickled calls on its standard input and output, one at a time.
"""

import io
import json
import pickle
import sys
import traceback
from datetime import datetime, timezone
from pathlib import Path

import django
from django.apps import apps
from django.core.management import call_command
from django.db import transaction

from django_distlock import Lock, LockBusy, single_instance, transaction_lock

leases = {}
transactions = []


def package_folders():
    """Where the package's modules came from. An editable install could supply a missing one."""
    folders = set()
    for name, module in list(sys.modules.items()):
        if name.split(".")[0] == "django_distlock":
            path = Path(module.__file__)
            folders.add(str(path.parents[name.count(".") + (path.stem == "__init__")]))
    return sorted(folders)


def acquire(name, wait=0):
    """Return (epoch, token), or None if the lock is busy."""
    try:
        lease = leases[name] = Lock(name, wait=wait).acquire()
    except LockBusy:
        return None
    return lease.epoch, lease.token


def check(name):
    leases[name].check()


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
    return single_instance(name=name, **options)(lambda: True)() is True


def fail_job(name):
    @single_instance(name=name)
    def job():
        raise KeyError("no such price: 5 €")

    try:
        job()
    except KeyError:
        return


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


def report(subcommand):
    return json.loads(manage("distlock", subcommand, "--json"))


def rows():
    """Each table's rows, in the columns that this version knows."""
    models = apps.get_app_config("django_distlock").get_models()
    return {model.__name__: list(model.objects.values()) for model in models}


def age_runs(job):
    """Move its runs to long before the retention."""
    long_ago = datetime(2001, 1, 1, tzinfo=timezone.utc)
    runs = apps.get_model("django_distlock", "Run").objects.filter(job=job)
    runs.update(started_at=long_ago, finished_at=long_ago)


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
