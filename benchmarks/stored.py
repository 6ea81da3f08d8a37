"""Stored schedules under a real `distlock scheduler`."""

import time
import uuid
from datetime import timedelta
from functools import partial
from importlib import import_module

from django.db import connection
from django.utils import timezone

from django_distlock.models import Job, Run, Schedule
from tests.support.waiting import wait_until

from .peers import OURS
from .rig import ratio, show, spread
from .scheduler import peer_database, running, running_scheduler

_WATCH, _BURST = 10, 2000


def store(prefix, count, when):
    import_module("benchmarks.customers.tasks")
    rows = (
        Schedule(name=f"{prefix}:{n}", job="report", when=when, args=[f"{prefix}:{n}"])
        for n in range(count)
    )
    Schedule.objects.bulk_create(rows, batch_size=1000)


def one_offs(rig):
    print(
        f"\n{_BURST:,} calls of one job that are due together: seconds to the last end, and ratio"
    )
    for name in rig.stores("postgres"):
        with (
            running_scheduler(rig, name, "customers") as (project, _),
            running(project, "benchmarks.customers.peer", address := peer_database()),
            connection.Database.connect(address, autocommit=True) as peer,
        ):
            Job.objects.update_or_create(name="clock", defaults={"paused": True})
            wait_until(lambda: "ready" in (project.folder / "log").read_text())
            times = rig.alternate({OURS: _our_burst, "Procrastinate": partial(_their_burst, peer)})
        ours, theirs = times.values()
        show(OURS, spread(ours, 2), ratio(theirs, ours))
        show("Procrastinate, no locks", spread(theirs, 2))


def _our_burst():
    due = timezone.now() + timedelta(seconds=2)
    store(prefix := uuid.uuid4().hex, _BURST, due)
    time.sleep((due - timezone.now()).total_seconds())
    runs = Run.objects.filter(job="report", finished_at__gte=due, status="succeeded")
    while runs.count() < _BURST:
        time.sleep(0.25)
    Schedule.objects.filter(name__startswith=prefix).delete()
    return (runs.latest("finished_at").finished_at - due).total_seconds()


def _their_burst(peer):
    peer.execute(
        "INSERT INTO procrastinate_jobs (queue_name, task_name, args) SELECT 'default', 'report', "
        f"jsonb_build_object('customer', n) FROM generate_series(1, {_BURST}) n"
    )
    due, left = timezone.now(), "SELECT 1 FROM procrastinate_jobs WHERE status IN ('todo', 'doing')"
    while peer.execute(f"{left} LIMIT 1").fetchone():
        time.sleep(0.25)
    return (
        peer.execute("SELECT max(at) FROM procrastinate_events").fetchone()[0] - due
    ).total_seconds()


def backlog(rig):
    print("\nSeconds from the tick to the start of a job that is due each second, beside")
    for name in rig.stores("postgres", "mariadb", "sqlite"):
        with running_scheduler(rig, name, "customers") as (project, scheduler):

            def watch(label, name=name, file=project.folder / "lateness", scheduler=scheduler):
                file.write_text("")
                runs, before = Run.objects.filter(job="report"), sum(scheduler.cpu_times()[:2])
                done = runs.count()
                time.sleep(_WATCH)
                busy, late = sum(scheduler.cpu_times()[:2]) - before, file.read_text().split()
                use = f"{busy / _WATCH:.0%} of a core, {scheduler.memory_info().rss / 1e6:.0f} MB"
                rate = f"{(runs.count() - done) / _WATCH:.0f} other calls a second"
                show(f"{name}, {label}", spread(list(map(float, late)), 2), use, rate)

            watch("nothing")
            for part in range(100):  # SQLite has one writer
                store(f"yearly:{part}", 1000, "@yearly")
            watch("100,000 schedules")
            Job.objects.update_or_create(name="report", defaults={"paused": True})
            for part in range(20):
                store(f"once:{part}", 1000, timezone.now())
            wait_until(lambda: Schedule.objects.filter(next_run=None).count() == 20_000, 120)
            watch("20,000 paused")
            Job.objects.update(paused=False)
            watch("20,000 due")
