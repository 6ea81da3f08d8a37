"""The processes in which `distlock scheduler` runs jobs. Each child makes one call, and ends.

A child is spawned, in a session of its own. It holds its own lease, and records its own run, so it
does not need the scheduler to stay alive.
"""

import json
import logging
import math
import os
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

from django_distlock import conf, signals
from django_distlock.errors import LockUnavailable
from django_distlock.jobs.registry import DeclaredJob, declared_jobs
from django_distlock.jobs.spec import Controls, matches_node
from django_distlock.locks.lease import Lease, held_lock
from django_distlock.models import Call, Cause, Run
from django_distlock.process import exits
from django_distlock.runs import calls, deaths, heartbeat, ledger
from django_distlock.runs.verdicts import NotRun
from django_distlock.scheduler.sweep import Starter
from django_distlock.utils import logs
from django_distlock.utils.clock import monotonic
from django_distlock.utils.text import printable
from django_distlock.utils.threads import spawn

logger = logging.getLogger("django_distlock")

# Tells `distlock scheduler` that it is a child: which call to make, and the module with its job.
_VARIABLE = "_DISTLOCK_CHILD"
_MAX_HOLD_GRACE = 2.0  # a child ends itself at max_hold, unless one long call holds the GIL
_TIME_TO_RECORD = 0.8  # a lost lock is released after one second
_FIRST_WAIT, _LONGEST_WAIT = 5, 300  # seconds before a call that leaves no trace starts again
_TIME_TO_HANG = 30.0  # after its call has expired
_TIME_TO_EXIT = 30.0  # for the threads that a job has left behind


@dataclass
class Child:
    call: Call
    process: "subprocess.Popen[bytes]"
    check_at: float = 0  # when to look again at whether it must be killed

    def latest_run(self) -> Run | None:
        """What this process has recorded. Raises LockUnavailable."""
        ours = {"call_id": self.call.pk, "node": conf.node(), "pid": self.process.pid}
        return ledger.runs(lambda rows: rows.filter(**ours).order_by("pk").last())

    def send(self, number: int) -> None:
        """Signal it, and whatever it has started."""
        with suppress(ProcessLookupError, PermissionError):
            if os.name == "posix":
                os.killpg(self.process.pid, number)
            else:
                self.process.terminate()

    def kill(self) -> None:
        self.send(getattr(signal, "SIGKILL", signal.SIGTERM))


class Children(Starter):
    """Starts a child for each call: one for a job at most, and `limit` in all.

    Args:
        command: The command line that runs `distlock scheduler` again.
        environment: The children's environment.
    """

    least_life = 30.0  # or a job whose period is shorter than Django's start would never run

    def __init__(
        self,
        jobs: Mapping[str, DeclaredJob],
        limit: int,
        command: Sequence[str],
        environment: Mapping[str, str],
    ) -> None:
        self.jobs, self._limit = jobs, limit
        self._command, self._environment = command, environment
        self.running: dict[str, Child] = {}  # by job
        self.is_stopping = False  # a signal handler sets it, perhaps in the middle of a sweep

    def room_for(self, job: DeclaredJob, controls: Controls) -> int:
        is_full = job.spec.name in self.running or len(self.running) >= self._limit
        is_here = matches_node(conf.node(), controls.nodes or job.spec.nodes)
        return int(is_here and not (is_full or self.is_stopping))

    def start(self, call: Call) -> None:
        task = json.dumps([call.pk, self.jobs[call.job].function.__module__])
        process = subprocess.Popen(
            self._command,
            env={**self._environment, _VARIABLE: task},
            stdin=subprocess.DEVNULL,
            start_new_session=True,  # so that Ctrl-C reaches only the scheduler
        )
        self.running[call.job] = Child(call, process, monotonic() + 1)

    def time_to_start(self, call: Call) -> float:
        return float(min(_FIRST_WAIT * 2 ** min(call.sends - 1, 10), _LONGEST_WAIT))

    def reap(self) -> list[Child]:
        """Return the children that have ended, after killing those that must."""
        ended = []
        for name, child in list(self.running.items()):
            with suppress(LockUnavailable):  # its heartbeat then shows a death
                if child.process.poll() is not None:
                    if child.process.returncode < 0:
                        child.kill()  # what it had started must not run beside its recovery
                    ended.append(self.running.pop(name))
                    if (run := child.latest_run()) and run.finished_at is None:
                        deaths.record_death(run, "Its process ended before it recorded an end.")
                elif monotonic() >= child.check_at:
                    child.check_at = monotonic() + 1
                    _kill_if_stuck(child)
        return ended


def _kill_if_stuck(child: Child) -> None:
    run, now, job = child.latest_run(), ledger.now_in_micros(), printable(child.call.job)
    is_unended = run and (run.finished_at is None or run.found_dead)
    if run is None and now >= (child.call.expires_at or 0) + _TIME_TO_HANG * 1e6:
        logger.warning("A process for %s began no run in time, so it is killed.", job)
        child.kill()
    elif run and run.max_hold_at is None:
        child.check_at = math.inf
    elif run and is_unended and now >= (run.max_hold_at or 0) + _MAX_HOLD_GRACE * 1e6:
        logger.warning("%s reached max_hold, so it is killed.", job)
        if (call := calls.find(child.call.pk)) and call.number == run.number:  # not yet replaced
            deaths.record_stop(call.pk, Cause.MAX_HOLD)
        child.kill()


def assignment() -> tuple[str, str] | None:
    """In a child, the id of its call and the module of its job. Its own children get neither."""
    value = os.environ.pop(_VARIABLE, None)
    return tuple(json.loads(value)) if value else None


def run_in_child(call_id: str, module: str) -> int:
    """Make the call, and return the process's exit code."""
    try:
        if not (call := calls.find(call_id)):
            return 0
    except LockUnavailable as error:
        logger.warning("A scheduled call could not start, and still waits: %s", error)
        return exits.UNAVAILABLE
    _end_at_max_hold()
    try:
        return _call(call, module)
    finally:
        heartbeat.wait_for_ends(for_ever=True)
        with suppress(RuntimeError):  # no thread can start
            spawn("exit", _exit_soon, call.job)


def _exit_soon(job: str) -> None:
    """Python waits for threads at its exit, and the job's next run waits for this process."""
    time.sleep(_TIME_TO_EXIT)
    message = "%s has ended, but its process did not exit, so it is ended. Did it leave a thread?"
    logger.warning(message, printable(job))
    logs.flush(1)
    os._exit(1)


def _call(call: Call, module: str) -> int:
    try:
        if call.job not in declared_jobs():
            import_module(module)
        declared_jobs()[call.job].call(replace(calls.trigger_of(call), logs_errors=True))
    except NotRun as not_run:
        if not_run.decision.warns:
            logger.warning("%s could not start, and still waits: %s", call.job, not_run)
    except Exception:
        logger.exception("%s failed.", call.job)
        return 1
    return 0


def _end_at_max_hold() -> None:
    """End this process when the lease of its run reaches `max_hold`."""
    runs: list[Run] = []
    pid, recorded = os.getpid(), threading.Event()

    def note_start(run: Run, **kwargs: Any) -> None:
        runs[:] = runs[:1] or [run]  # not the jobs that this one calls

    def record() -> None:
        with suppress(LockUnavailable):
            logs.flush(0.1)
            deaths.record_own_death(runs[0], Cause.MAX_HOLD, "So its process was ended.")
        recorded.set()

    def end(lease: Lease, **kwargs: Any) -> None:
        held = held_lock(lease)
        if held.reached_max_hold and runs and held.claim.id == runs[0].claim and os.getpid() == pid:
            try:
                spawn("max-hold", record)
                recorded.wait(_TIME_TO_RECORD)
            finally:
                if os.name == "posix":
                    os.killpg(0, signal.SIGKILL)
                os._exit(exits.LOST)

    signals.run_started.connect(note_start, weak=False)
    signals.lease_lost.connect(end, weak=False)
