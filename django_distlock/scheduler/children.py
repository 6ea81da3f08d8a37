"""Starting a child process for each call, and seeing it to its end. child.py is the other side."""

import logging
import math
import os
import signal
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from django_distlock import conf
from django_distlock.errors import LockUnavailable
from django_distlock.jobs.registry import DeclaredJob
from django_distlock.jobs.spec import Controls, matches_node
from django_distlock.models import Call, Cause, Run
from django_distlock.runs import calls, deaths, ledger
from django_distlock.scheduler.launchers import Launcher
from django_distlock.scheduler.sweep import Starter
from django_distlock.utils.clock import monotonic
from django_distlock.utils.text import printable

logger = logging.getLogger("django_distlock")

_MAX_HOLD_GRACE = 2.0  # a child ends itself at max_hold, unless one long call holds the GIL
_FIRST_WAIT, _LONGEST_WAIT = 5, 300  # seconds before a call that leaves no trace starts again
_TIME_TO_HANG = 30.0  # after its call has expired


@dataclass
class Child:
    call: Call
    id: str  # its run has this too. On Windows, `pid` may be that of a launcher.
    pid: int
    orders: int  # a pipe
    check_at: float  # when to look again at whether it must be killed
    exit_code: int = 0
    run: Run | None = None  # once it has ended
    is_known: bool = False  # whether the ledger has said what that run is

    def find_run(self) -> Run | None:
        """Raises LockUnavailable."""
        ours = {"call_id": self.call.pk, "child": self.id}
        return ledger.runs(lambda rows: rows.filter(**ours).order_by("pk").last())

    def tell(self, order: bytes) -> None:
        with suppress(OSError):  # it has just ended
            os.write(self.orders, order)

    def kill(self, *, has_exited: bool = False) -> None:
        """Kill it, and whatever it has started."""
        number = getattr(signal, "SIGKILL", signal.SIGTERM)
        with suppress(OSError):
            if not has_exited:
                os.kill(self.pid, number)
        with suppress(OSError):
            if os.name == "posix":
                os.killpg(self.pid, number)


class Children(Starter):
    """Starts a child for each call: one for a job at most, and `limit` in all."""

    least_life = 30.0  # or a spawned job whose period is shorter than Django's start never runs

    def __init__(self, jobs: Mapping[str, DeclaredJob], limit: int, launcher: Launcher) -> None:
        self.jobs, self._limit, self.launcher = jobs, limit, launcher
        self.running: dict[str, Child] = {}  # by job
        self.keepers: list[int] = []  # the pids of the processes that keep output
        self.is_stopping = False  # a signal handler sets it, perhaps in the middle of a sweep

    def room_for(self, job: DeclaredJob, controls: Controls) -> int:
        if self.is_stopping or job.spec.name in self.running or len(self.running) >= self._limit:
            return 0
        return int(matches_node(conf.node(), controls.nodes or job.spec.nodes))

    def start(self, call: Call) -> None:
        job, child_id, output = self.jobs[call.job], os.urandom(8).hex(), None
        task = {"job": call.job, "call": call.pk, "child": child_id, "keeps": False}
        task |= {"module": job.function.__module__, "is_task": job.caller is not None}
        with ExitStack() as theirs, ExitStack() as ours:
            if job.spec.keep_output:
                printed, output = os.pipe()
                theirs.callback(os.close, printed)
                theirs.callback(os.close, output)
                self.keepers.append(self.launcher.launch(task | {"keeps": True}, printed))
            stdin, orders = os.pipe()
            theirs.callback(os.close, stdin)
            ours.callback(os.close, orders)
            pid = self.launcher.launch(task, stdin, output)
            ours.pop_all()
        self.running[call.job] = Child(call, child_id, pid, orders, monotonic() + 1)

    def time_to_start(self, call: Call) -> float:
        return float(min(_FIRST_WAIT * 2 ** min(call.sends - 1, 10), _LONGEST_WAIT))

    def tell(self, order: bytes) -> None:
        for child in list(self.running.values()):
            child.tell(order)

    def reap(self) -> list[Child]:
        """Return the children that have ended, after killing those that must."""
        self.keepers = [pid for pid in self.keepers if self.launcher.exit_code(pid) is None]
        ended = []
        for name, child in list(self.running.items()):
            with suppress(LockUnavailable):  # its heartbeat then shows a death
                if (code := self.launcher.exit_code(child.pid)) is not None:
                    ended.append(self.running.pop(name))
                    os.close(child.orders)
                    child.kill(has_exited=True)  # its programs must not run beside its recovery
                    child.exit_code = code
                    child.run, child.is_known = child.find_run(), True
                    if child.run and child.run.finished_at is None:
                        deaths.record_death(
                            child.run, "Its process ended before it recorded an end."
                        )
                elif monotonic() >= child.check_at:
                    child.check_at = monotonic() + 1
                    _kill_if_stuck(child)
        return ended


def _kill_if_stuck(child: Child) -> None:
    run, now, job = child.find_run(), ledger.now_in_micros(), printable(child.call.job)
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
