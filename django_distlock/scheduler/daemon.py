"""`manage.py distlock scheduler`: the process that fires schedules, and starts their calls."""

import os
import signal
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from datetime import datetime
from importlib import import_module
from queue import Empty

from django.conf import settings
from django.utils import timezone

from django_distlock import conf
from django_distlock.errors import LockUnavailable
from django_distlock.jobs.registry import DeclaredJob, declared_jobs
from django_distlock.jobs.ticks import UTC
from django_distlock.management import reports
from django_distlock.models import SchedulerRow
from django_distlock.operations.jobs import duration
from django_distlock.process import exits
from django_distlock.runs import calls
from django_distlock.scheduler.children import Child, Children
from django_distlock.scheduler.duties import JobScheduler, watch_in_background
from django_distlock.scheduler.sweep import Starter
from django_distlock.utils.clock import monotonic
from django_distlock.utils.durations import brief
from django_distlock.utils.loops import Repeater
from django_distlock.utils.queues import SignalSafeQueue
from django_distlock.utils.text import local_time

_BEFORE_KILL = 5.0  # seconds between the SIGTERM and the SIGKILL that end the runs


class SchedulerProcess:
    """Runs plain jobs in children, and sends Celery tasks from a thread, until it is stopped.

    Args:
        say: Prints one line.
        from_command_line: Whether this process's command line is what started the scheduler.
    """

    def __init__(
        self, say: Callable[[str], None], concurrency: int, from_command_line: bool
    ) -> None:
        self._say = say
        self._queue = _celery_starter(say)
        tasks = self._queue.jobs if self._queue else {}
        others = {name: job for name, job in declared_jobs().items() if name not in tasks}
        for name, job in others.items():
            if job.spec.is_scheduled and job.required_arguments:
                raise ValueError(f"{name} is scheduled and needs arguments, but is no Celery task.")
        plain = {name: job for name, job in others.items() if not job.required_arguments}
        self._children = Children(plain, concurrency, *_how_to_spawn(from_command_line))
        self._wakeups: SignalSafeQueue[None] = SignalSafeQueue()
        self._stop_signals = 0

    def run(self) -> None:
        """Return once a signal has stopped the scheduler, and its runs have ended."""
        child_ended = [signal.SIGCHLD] if hasattr(signal, "SIGCHLD") else []
        with ExitStack() as stack:
            stack.enter_context(exits.handling([signal.SIGTERM, signal.SIGINT], self._on_stop))
            stack.enter_context(exits.handling(child_ended, lambda *_: self._wakeups.put(None)))
            self._print_jobs()
            with watch_in_background():
                self._schedule()
                self._wait_for_runs()
            self._say("Stopped.")

    def _on_stop(self, *_: object) -> None:
        self._stop_signals += 1
        self._children.is_stopping = True
        self._wakeups.put(None)

    def _schedule(self) -> None:
        with ExitStack() as stack:
            if self._queue and self._queue.jobs:  # on a thread, so that a broker delays no child
                sender = JobScheduler(self._queue, SchedulerRow.Kind.SCHEDULER)
                stack.callback(sender.close)
                stack.callback(Repeater("celery-sweep", sender.run_once).stop)
            scheduler = JobScheduler(self._children, SchedulerRow.Kind.SCHEDULER)
            stack.callback(scheduler.close)
            while not self._stop_signals:
                self._sleep(scheduler.run_once())

    def _wait_for_runs(self) -> None:
        children = self._children.running
        if children:
            self._say(f"Waiting for {', '.join(children)}. Send the signal again to end them.")
        while children and self._stop_signals < 2:
            self._sleep(0.5)
        for child in children.values():
            child.send(signal.SIGTERM)
        kill_at = monotonic() + _BEFORE_KILL
        while children:
            if monotonic() >= kill_at:
                for child in children.values():
                    child.kill()
            self._sleep(0.1)

    def _sleep(self, seconds: float) -> None:
        with suppress(Empty):
            self._wakeups.get(timeout=seconds)
        for child in self._children.reap():
            self._say(f"{local_time(datetime.now(UTC))}  {child.call.job}: {_outcome(child)}")

    def _print_jobs(self) -> None:
        rows = _job_rows(self._children.jobs, "a child process")
        rows += _job_rows(self._queue.jobs, "Celery") if self._queue else []
        self._say(f"The scheduler on {conf.node()} has {len(rows)} scheduled job(s).")
        for line in reports.table(rows).splitlines() if rows else ():
            self._say(line)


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


def _outcome(child: Child) -> str:
    code = child.process.returncode
    ending = f"killed by signal {-code}" if code < 0 else f"exit code {code}"
    try:
        run = child.latest_run()
        waiting = None if run or code else _why_it_waits(child)
    except LockUnavailable:
        return f"ended ({ending}), and the ledger is unavailable"
    if run is None:
        return f"did not start. {waiting or ending.capitalize()}"
    if run.status in ("running", "crashed"):
        return f"crashed ({ending})"
    took = "" if duration(run) is None else f" in {brief(duration(run))}"
    return f"{run.status}{took}. {run.reason}".rstrip()


def _why_it_waits(child: Child) -> str:
    call = calls.find(child.call.pk)
    return call.reason if call and call.is_open else "Its call had ended."


def _celery_starter(say: Callable[[str], None]) -> Starter | None:
    """None unless the project has imported Celery, which is optional."""
    if not sys.modules.get("celery"):
        return None
    return import_module("django_distlock.celery.starter").QueueStarter(on_sent=say)  # type: ignore[no-any-return]


def _how_to_spawn(from_command_line: bool) -> tuple[list[str], dict[str, str]]:
    """A command line that runs `distlock scheduler` in a new process, and its environment."""
    if from_command_line:  # so that whatever manage.py sets up also holds in a child
        return [sys.executable, *sys.orig_argv[1:]], dict(os.environ)
    if not settings.SETTINGS_MODULE:
        raise ValueError("The scheduler's children need a settings module to import.")
    environment = os.environ | {
        "DJANGO_SETTINGS_MODULE": settings.SETTINGS_MODULE,
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    return [sys.executable, "-m", "django", "distlock", "scheduler"], environment
