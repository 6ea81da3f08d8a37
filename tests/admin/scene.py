"""A shop's bad night, for the pages to show."""

import time
from datetime import timedelta
from uuid import uuid4

from django.utils import timezone

from django_distlock.models import BeatEntry, Call, Event, Job, SchedulerRow

from .pages import add_run

DAY = 86400
LONG_NODE = "ip-10-20-130-47.eu-west-1.ec2.internal"
LONG_JOB = "accounting.reconciliation.tasks.reconcile_payment_provider_settlements_with_the_bank"
LONG_KEY = "export:" + "0123456789abcdef" * 56
INVOICES, PAUSED = "billing.jobs.send_invoices", "shop.jobs.sync_stock"
SCHEDULES = {
    INVOICES: ("0 3 * * *", DAY, 95),
    "billing.jobs.charge_subscriptions": ("0 * * * *", 3600, 40),
    PAUSED: ("*/15 * * * *", 900, 12),
    "shop.jobs.warm_cache": ("*/5 * * * *", 300, 2),
}


def micros(seconds_ago=0):
    return int((time.time() - seconds_ago) * 1e6)


def add_scheduler(node, kind="scheduler", jobs=(), pid=4107):
    row = {"kind": kind, "node": node, "pid": pid, "jobs": list(jobs)}
    SchedulerRow.objects.create(id=uuid4().hex, seen_at=micros(-600), **row)  # outlives the test


def add_recovery(job, ago=60, took=1, node="node-1"):
    """A run that crashed, and the run that recovered it."""
    same = {"task_id": str(uuid4()), "call_id": uuid4().hex}
    why = "It showed no sign of life for a lease before it recorded an end."
    crashed = add_run(job, "crashed", ago=ago, node=node, number=1, reason=why, **same)
    return crashed, add_run(job, ago=ago - 35, took=took, node="node-2", number=2, **same)


def _control(name, kind, reason, detail="", **state):
    Job.objects.update_or_create(name=name, defaults=state)
    at = timezone.now() - timedelta(minutes=25)
    Event.objects.create(
        kind=kind, subject=name, detail=detail, actor="on-call", reason=reason, created_at=at
    )


def _history(name, every, took, failures=(), crashes=()):
    latest = max((time.time() - 3 * 3600) % every, took + 40)  # a daily job runs at 03:00
    latest += 1800 * (name == PAUSED)
    for back in range(19, -1, -1):
        ago, node = latest + back * every, f"node-{back % 3 + 1}"
        length = took * (0.8 + back * 7 % 5 / 10)
        if back in crashes:
            add_recovery(name, ago, length, node)
        elif back in failures:
            why = "SMTPServerDisconnected: Connection unexpectedly closed"
            add_run(name, "failed", ago=ago, took=length / 3, node=node, reason=why)
        else:
            add_run(name, ago=ago, took=length, node=node)


def bad_night():
    for name, (schedule, every, took) in SCHEDULES.items():
        Job.objects.create(name=name)
        times = {"tick": micros(), "seen_at": micros()}
        BeatEntry.objects.create(id=name, name=name, schedule=schedule, **times)
        failures, crashes = (0, 1) if name == INVOICES else (), (5,) if "billing" in name else ()
        _history(name, every, took, failures, crashes)
    add_scheduler("node-1", jobs=SCHEDULES)
    add_scheduler("node-2", jobs=SCHEDULES, pid=3882)
    add_scheduler("node-3", "beat", pid=912)
    _history("search.tasks.rebuild_index", 7200, 300)
    _control("search.tasks.rebuild_index", "pinned", "It has the disk", "to node3", nodes=["node3"])
    _control(PAUSED, "paused", "The supplier's API is down", paused=True)
    add_waiting_call(INVOICES, "The lock is held by node-2 (pid 3882).")


def add_waiting_call(job, reason="", **fields):
    times = {"fired_at": micros(40), "due_at": micros(40), "expires_at": micros(-3600)}
    fields = {"kind": "by hand", "task_id": uuid4().hex, "changed_at": 1, **times, **fields}
    Call.objects.create(id=uuid4().hex, job=job, reason=reason, **fields)


def long_names():
    """Return the job's latest run."""
    add_scheduler(LONG_NODE)
    _control(LONG_JOB, "paused", "See " + "x" * 200, paused=True)
    _control(LONG_JOB, "pinned", "", f"to {LONG_NODE}", nodes=[LONG_NODE])
    add_recovery(LONG_JOB, 600, node=LONG_NODE)
    add_waiting_call(LONG_JOB, f"The lock {LONG_KEY} is held by {LONG_NODE}.")
    why = f"KeyError: '{LONG_KEY}'"
    return add_run(LONG_JOB, "failed", key=LONG_KEY, node=LONG_NODE, reason=why, error=why)
