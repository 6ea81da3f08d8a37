"""Stored schedules under a real `distlock scheduler`."""

import time
from importlib import import_module

from django.utils import timezone

from django_distlock.models import Job, Run, Schedule
from tests.support.waiting import wait_until

from .rig import show, spread
from .scheduler import running_scheduler

_WATCH = 10


def store(prefix, count, when):
    import_module("benchmarks.customers.tasks")
    rows = (
        Schedule(name=f"{prefix}:{n}", job="report", when=when, args=[f"{prefix}:{n}"])
        for n in range(count)
    )
    Schedule.objects.bulk_create(rows, batch_size=1000)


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
