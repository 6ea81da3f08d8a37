"""The processes in which `distlock scheduler` runs jobs. Each child makes one call, and ends.

A child is spawned, in a session of its own. It holds its own lease, and records its own run, so it
does not need the scheduler to stay alive.
"""

import json
import logging
import os
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from django_distlock import conf, signals
from django_distlock.backends.base import Claim
from django_distlock.db import orm
from django_distlock.errors import LockUnavailable
from django_distlock.jobs import crashes, ledger, owed
from django_distlock.jobs.decisions import NotRun, Outcome
from django_distlock.jobs.registry import DeclaredJob, declared_jobs
from django_distlock.jobs.spec import Controls, matches_node
from django_distlock.locks.lease import Lease, held_lock
from django_distlock.management.program import exits
from django_distlock.models import OwedRun, Run
from django_distlock.scheduling.sweep import Starter
from django_distlock.utils import logs
from django_distlock.utils.clock import monotonic
from django_distlock.utils.text import printable
from django_distlock.utils.threads import spawn

logger = logging.getLogger("django_distlock")

# Tells `distlock scheduler` that it is a child: which row to run, and the module with its job.
_VARIABLE = "_DISTLOCK_CHILD"
_MAX_HOLD_GRACE = 2.0  # a child ends itself at max_hold, unless one long call holds the GIL
_TIME_TO_RECORD = 0.8  # a lost lock is released after one second
_MAX_HOLD = "It reached max_hold, so its process was ended."
_OUTAGE_PATIENCE = 30.0
_TIME_TO_EXIT = 30.0  # for the threads that a job has left behind


@dataclass
class Child:
    row: OwedRun
    process: "subprocess.Popen[bytes]"
    check_max_hold_at: float

    def latest_run(self) -> Run | None:
        """What this process has recorded. Raises LockUnavailable."""
        runs = ledger.runs_of_task(self.row.task_id)
        ours = [run for run in runs if (run.node, run.pid) == (conf.node(), self.process.pid)]
        return ours[-1] if ours else None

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

    def can_start(self, row: OwedRun, controls: Controls) -> bool:
        job = self.jobs.get(row.job)
        if self.is_stopping or not job or row.route != OwedRun.Route.JOB:
            return False
        has_room = row.job not in self.running and len(self.running) < self._limit
        return has_room and matches_node(conf.node(), controls.nodes or job.spec.nodes)

    def start(self, row: OwedRun) -> None:
        job = self.jobs[row.job]
        process = subprocess.Popen(
            self._command,
            env={**self._environment, _VARIABLE: json.dumps([row.pk, job.function.__module__])},
            stdin=subprocess.DEVNULL,
            start_new_session=True,  # so that Ctrl-C reaches only the scheduler
        )
        max_hold = job.spec.lock_options.max_hold or float("inf")
        self.running[row.job] = Child(row, process, monotonic() + max_hold + _MAX_HOLD_GRACE)

    def starting(self) -> Sequence[OwedRun]:
        return [child.row for child in self.running.values() if child.process.poll() is None]

    def reap(self) -> list[Child]:
        """Return the children that have ended, after ending those that are past `max_hold`."""
        ended = []
        for name, child in list(self.running.items()):
            if child.process.poll() is not None:
                if child.process.returncode < 0:
                    child.kill()  # what it had started must not run beside its recovery
                    self._record_max_hold(child)
                ended.append(self.running.pop(name))
            elif monotonic() >= child.check_max_hold_at:
                child.check_max_hold_at = monotonic() + 1
                if self._record_max_hold(child, _MAX_HOLD_GRACE):
                    logger.warning("%s reached max_hold, so it is killed.", printable(name))
                    child.kill()
        return ended

    def _record_max_hold(self, child: Child, grace: float = 0) -> bool:
        """If its run is past `max_hold`, make sure that it is not taken for a crash."""
        if max_hold := self.jobs[child.row.job].spec.lock_options.max_hold:
            with suppress(LockUnavailable):  # only the ledger knows when its run began
                run = child.latest_run()
                age = (ledger.now() - orm.loaded(run.started_at)).total_seconds() if run else 0
                if run and age >= max_hold + grace:
                    crashes.record_given_up(run, _MAX_HOLD)
                    return True
        return False


def assignment() -> tuple[str, str] | None:
    """In a child, the id of its row and the module of its job. Its own children get neither."""
    value = os.environ.pop(_VARIABLE, None)
    return tuple(json.loads(value)) if value else None


def run_in_child(owed_id: str, module: str) -> int:
    """Make the call that the row asks for, and return the process's exit code."""
    try:
        if not (row := owed.find(owed_id)):
            return 0
    except LockUnavailable as error:
        logger.warning("A scheduled call could not start, and stays owed: %s", error)
        return exits.UNAVAILABLE
    _end_at_max_hold()
    try:
        return _call(row, module)
    finally:
        with suppress(RuntimeError):  # no thread can start
            spawn("exit", _exit_soon, row.job)


def _exit_soon(job: str) -> None:
    """Python waits for threads at its exit, and the job's next run waits for this process."""
    time.sleep(_TIME_TO_EXIT)
    message = "%s has ended, but its process did not exit, so it is ended. Did it leave a thread?"
    logger.warning(message, printable(job))
    logs.flush(1)
    os._exit(1)


def _call(row: OwedRun, module: str) -> int:
    give_up_at, unused_claims = monotonic() + _OUTAGE_PATIENCE, list[str]()
    while True:
        try:
            if row.job not in declared_jobs():
                import_module(module)
            declared_jobs()[row.job].call(owed.trigger_of(row, tuple(unused_claims)))
            return 0
        except NotRun as not_run:
            if not_run.decision.outcome is not Outcome.REQUEUE or not_run.decision.wrong_node:
                return 0
            if monotonic() >= give_up_at:
                logger.warning("%s could not start, and stays owed: %s", row.job, not_run)
                return exits.UNAVAILABLE
            # Only this process knows that a start which it could not take back is not a crash.
            unused_claims.append(not_run.unused_claim)
            time.sleep(1)
        except Exception:
            logger.exception("%s failed.", row.job)
            return 1


def _end_at_max_hold() -> None:
    """End this process when the lease of its run reaches `max_hold`."""
    runs: list[Run] = []
    pid, recorded = os.getpid(), threading.Event()

    def note_start(run: Run, **kwargs: Any) -> None:
        runs[:] = runs[:1] or [run]  # not the jobs that this one calls

    def record(claim: Claim) -> None:
        with suppress(LockUnavailable):
            crashes.record_given_up(runs[0], _MAX_HOLD)
            logs.flush(0.1)
            claim.release()
        recorded.set()

    def end(lease: Lease, **kwargs: Any) -> None:
        held = held_lock(lease)
        if held.reached_max_hold and runs and held.claim.id == runs[0].claim and os.getpid() == pid:
            try:
                spawn("max-hold", record, held.claim)
                recorded.wait(_TIME_TO_RECORD)
            finally:
                if os.name == "posix":
                    os.killpg(0, signal.SIGKILL)
                os._exit(exits.LOST)

    signals.run_started.connect(note_start, weak=False)
    signals.lease_lost.connect(end, weak=False)
