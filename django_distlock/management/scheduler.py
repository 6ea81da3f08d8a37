"""Setting `distlock scheduler` up from its arguments, and what it prints."""

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from functools import partial
from importlib import import_module
from types import ModuleType

from django.utils import timezone

from django_distlock import conf
from django_distlock.errors import LockUnavailable
from django_distlock.jobs.registry import DeclaredJob, autodiscover, declared_jobs
from django_distlock.jobs.ticks import UTC
from django_distlock.management import reports
from django_distlock.operations.jobs import duration
from django_distlock.runs import calls
from django_distlock.scheduler import child, launchers
from django_distlock.scheduler.children import Child, Children
from django_distlock.scheduler.daemon import Daemon
from django_distlock.utils.durations import brief
from django_distlock.utils.text import local_time


def celery_support(module: str) -> ModuleType | None:
    """None unless the project has imported Celery, which is optional."""
    return sys.modules.get("celery") and import_module(f"django_distlock.celery.{module}")


def tasks_to_run_here() -> dict[str, DeclaredJob]:
    """The jobs that are Celery tasks, set to run in this process."""
    return eager.jobs() if (eager := celery_support("eager")) else {}


def serve_if_spawned() -> None:
    if task := launchers.spawned_task():
        autodiscover()
        child.main(declared_jobs() | (tasks_to_run_here() if task["is_task"] else {}), task)


def run(
    say: Callable[[str], None],
    limit: int,
    grace: float | None,
    *,
    once: bool,
    spawn: bool,
    own_process: bool,
) -> None:
    queue = starter.QueueStarter(say) if (starter := celery_support("starter")) else None
    jobs = declared_jobs()
    if queue and queue.is_eager:
        queue, jobs = None, jobs | tasks_to_run_here()
    jobs = {name: job for name, job in jobs.items() if not (queue and name in queue.jobs)}
    for name, job in jobs.items():
        if job.spec.is_scheduled and job.required_arguments:
            raise ValueError(f"{name} is scheduled and needs arguments, but is no Celery task.")
    jobs = {name: job for name, job in jobs.items() if not job.required_arguments}
    launcher: launchers.Launcher
    if spawn or not jobs or not launchers.can_fork():
        launcher = launchers.Spawner(from_command_line=own_process and "scheduler" in sys.argv)
    else:
        child.warm_up()
        launcher = launchers.Forker(partial(child.main, jobs))
    rows = _job_rows(jobs, "a child process") + _job_rows(queue.jobs if queue else {}, "Celery")

    def print_jobs() -> None:
        say(f"The scheduler on {conf.node()} has {len(rows)} scheduled job(s).")
        for line in reports.table(rows).splitlines() if rows else ():
            say(line)

    def print_end(ended: Child) -> None:
        say(f"{local_time(datetime.now(UTC))}  {ended.call.job}: {_outcome(ended)}")

    children = Children(jobs, limit, launcher)
    daemon = Daemon(children, queue, say, print_end, grace=grace, own_process=own_process)
    daemon.run(once=once, on_ready=print_jobs)
    say("Stopped.")


def _job_rows(jobs: Mapping[str, DeclaredJob], place: str) -> list[reports.Row]:
    now, zone = datetime.now(UTC), timezone.get_default_timezone()
    return [
        {
            "job": name,
            "schedule": job.spec.once_per.describe(),
            "next": job.spec.once_per.tick_at(now, zone).end,
            "runs_in": place,
        }
        for name, job in sorted(jobs.items())
        if job.spec.is_scheduled and job.spec.once_per
    ]


def _outcome(ended: Child) -> str:
    run, code = ended.run, ended.exit_code
    ending = f"killed by signal {-code}" if code < 0 else f"exit code {code}"
    if run and run.status in ("running", "crashed"):
        return f"crashed ({ending})"
    if run:
        took = "" if duration(run) is None else f" in {brief(duration(run))}"
        return f"{run.status}{took}. {run.reason}".rstrip()
    with suppress(LockUnavailable):
        if ended.is_known and code:
            return f"did not start. {ending.capitalize()}"
        if ended.is_known:
            call = calls.find(ended.call.pk)
            return (
                f"did not start. {call.reason if call and call.is_open else 'Its call had ended.'}"
            )
    return f"ended ({ending}), and the ledger is unavailable"
