"""A real `distlock scheduler` on PostgreSQL: a burst of jobs, its idle queries, and its memory."""

import math
import re
import subprocess
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
from django.conf import settings
from django.db import connection

from django_distlock.models import Run, SchedulerRow
from tests.support.project import Project
from tests.support.waiting import wait_until

from .midnight import IMPORT_TIME, JOBS, PERIOD
from .rig import ratio, show, spread

_IDLE_TIME = 20


def burst(rig):
    print(f"\n{JOBS} jobs that are due together: seconds from the tick to a start")
    for name in rig.stores("postgres"):
        with _scheduler(rig, name, JOBS, PERIOD) as (project, _), _procrastinate(project):
            first_tick = math.ceil((time.time() + 1) / (PERIOD // 2)) * (PERIOD // 2)
            ours, theirs = [], []
            for turn in range(2 * rig.rounds):
                tick = first_tick + turn * PERIOD // 2
                (theirs if tick % PERIOD else ours).append(_lateness(project, tick))
        show("", "first", "last")
        for label, rounds in (("django-distlock", ours), ("Procrastinate, 8 threads", theirs)):
            show(label, *(spread(list(map(pick, rounds)), 2) for pick in (min, max)))
        show("ratio", "", ratio(map(max, ours), map(max, theirs)))
        if max(map(max, ours + theirs)) > PERIOD / 2:
            print("  The machine is too busy: one burst ran into the next, and slowed it.")


def idle(rig):
    print(f"\nAn idle scheduler with {JOBS} jobs, over {_IDLE_TIME} s")
    for name in rig.stores("postgres"):
        with _scheduler(rig, name, JOBS, "@yearly") as (_, scheduler):
            time.sleep(5)  # it stores its schedules
            with _logging_statements(rig.server(name)) as statements:
                before = sum(scheduler.cpu_times()[:2])
                time.sleep(_IDLE_TIME)
                busy = sum(scheduler.cpu_times()[:2]) - before
        show("queries a second", f"{len(statements) / _IDLE_TIME:.1f}")
        show("share of a core", f"{busy / _IDLE_TIME:.1%}")


def memory(rig):
    print(f"\nResident MB and open files, over {rig.runs:,} runs of 40 jobs that are always due")
    for name in rig.stores("postgres"):
        with _scheduler(rig, name, 40, 1) as (_, scheduler):
            (template,) = scheduler.children()
            show("runs", "the scheduler", "its template process")
            for tenth in range(1, 11):
                while (done := _successes()) < rig.runs * tenth / 10:
                    time.sleep(1)
                    wait_until(lambda done=done: _successes() > done, 60)
                show(f"{done:,}", *map(_usage, (scheduler, template)))


def _successes():
    return Run.objects.filter(status="succeeded").count()


def _usage(process):
    return f"{process.memory_info().rss / 1e6:.1f} MB, {process.num_fds()} files"


def _scheduler(rig, store, jobs, schedule):
    return running_scheduler(rig, store, "midnight", BENCH_JOBS=jobs, BENCH_SCHEDULE=schedule)


@contextmanager
def project_for(rig, store, app, **values):
    with rig.nodes(store, 0), tempfile.TemporaryDirectory() as folder:
        login = ("ENGINE", "NAME", "HOST", "PORT", "USER", "PASSWORD", "OPTIONS")
        database = {key: connection.settings_dict[key] for key in login}
        values["DATABASES"] = {"default": database}
        values |= {"DISTLOCK": settings.DISTLOCK, "INSTALLED_APPS": ["django_distlock", app]}
        with closing(Project(Path(folder), values)) as project:
            yield project


@contextmanager
def running_scheduler(rig, store, app, **values):
    with (
        project_for(rig, store, f"benchmarks.{app}", **values) as project,
        running(project, "django", "distlock", "scheduler") as process,
    ):
        _wait_for(SchedulerRow.objects.exists, process, project)
        yield project, psutil.Process(process.pid)


def peer_database():
    """The address of a new database for Procrastinate."""
    with connection.cursor() as cursor:
        cursor.execute("DROP DATABASE IF EXISTS peer")
        cursor.execute("CREATE DATABASE peer")
    return "host={HOST} port={PORT} user={USER} dbname=peer".format(**connection.settings_dict)


@contextmanager
def _procrastinate(project):
    def has_caught_up():  # as it starts, it runs the tick that has just passed
        ticks = (int(file.name.split("-")[1]) for file in project.folder.glob("starts-*"))
        return any(tick % PERIOD and len(_starts(project, tick)) == JOBS for tick in ticks)

    with running(project, "benchmarks.midnight.peer", peer_database()) as process:
        _wait_for(has_caught_up, process, project)
        yield


@contextmanager
def running(project, *command):
    with (project.folder / "log").open("a") as log:
        process = project.start(*command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    try:
        yield process
    finally:
        process.terminate()
        process.wait(60)


def _wait_for(condition, process, project):
    wait_until(lambda: process.poll() is not None or condition(), 60 + IMPORT_TIME)
    if process.poll() is not None:
        raise SystemExit((project.folder / "log").read_text())


def _starts(project, tick):
    file = project.folder / f"starts-{tick}"
    return list(map(float, file.read_text().split())) if file.exists() else []


def _lateness(project, tick):
    while len(starts := _starts(project, tick)) < JOBS:
        if time.time() > tick + 2 * PERIOD:
            log = (project.folder / "log").read_text()[-2000:]
            raise SystemExit(f"{log}\nOnly {len(starts)} of {JOBS} jobs started in their tick.")
        time.sleep(0.5)  # seldom, to leave the cores to the jobs
    return starts


@contextmanager
def _logging_statements(server):
    """The server counts them, so that none is missed. The list is filled at the end."""

    def configure(change):
        with connection.cursor() as cursor:
            cursor.execute(f"ALTER SYSTEM {change}")
            cursor.execute("SELECT pg_reload_conf()")

    statements, log = [], server.folder / "log"
    configure("SET log_statement = 'all'")
    try:
        start = len(log.read_bytes())
        yield statements
        statements += re.findall(rb"LOG:  (?:statement|execute)", log.read_bytes()[start:])
    finally:
        configure("RESET log_statement")
