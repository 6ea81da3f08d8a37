"""What a scheduler's child does: it makes one call, and ends.

It holds its own lease and records its own run, so it does not need the scheduler to stay alive. The
scheduler's orders come on its standard input.
"""

import atexit
import logging
import os
import signal
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from typing import NoReturn

from django.db import DatabaseError

from django_distlock import conf
from django_distlock.backends import get_backend
from django_distlock.errors import Ended, Interrupted, LockUnavailable
from django_distlock.jobs import checkpoints
from django_distlock.jobs.registry import DeclaredJob, declared_jobs
from django_distlock.locks.lease import Lease, held_lock
from django_distlock.models import Call, Job, Run
from django_distlock.process import exits
from django_distlock.process.job_threads import JobThreads
from django_distlock.process.programs import end_group, reap
from django_distlock.process.supervisor import Supervisor
from django_distlock.runs import calls, heartbeat
from django_distlock.runs.verdicts import NotRun
from django_distlock.scheduler import output
from django_distlock.scheduler.launchers import Task
from django_distlock.utils.text import printable
from django_distlock.utils.threads import spawn

logger = logging.getLogger("django_distlock")

STOP, END = b"s", b"e"  # the orders: stop at a checkpoint, and end now
_TIME_FOR_THREADS = 1.0  # of a stopped job. At max_hold, the supervisor records its end sooner.
_TIME_TO_EXIT = 30.0  # for the threads that a job has left behind, and for `atexit`
_LEFT_A_THREAD = (
    "%s has ended, but its process did not exit, so it is ended. Did it leave a thread?"
)


def warm_up() -> None:
    """Before the fork, do once what Python and the ORM would do anew in every child."""
    import_module("django_distlock.runs.job_run")
    for alias in conf.aliases():
        get_backend(alias)
    with suppress(DatabaseError):  # MySQL's compiler asks for the server's version
        for model in (Call, Job, Run) * 10:  # Python optimizes code that it has seen a few times
            rows = model.objects.filter(pk=1).order_by("pk")[:1]
            rows.query.get_compiler(conf.ledger_database()).as_sql()
            model()


def main(jobs: Mapping[str, DeclaredJob], task: Task) -> NoReturn:
    """Do the task, and end the process without returning to the frames that a fork has copied."""
    code, threads, name = 1, JobThreads(), printable(task["job"])
    try:
        try:
            code = output.keep(task["call"], task["child"]) if task["keeps"] else _call(jobs, task)
        except (NotRun, LockUnavailable) as error:
            logger.warning("%s could not start, and still waits: %s", name, error)
        except Exception:
            logger.exception("%s failed.", name)
        heartbeat.wait_for_ends(for_ever=True)
        exits.end_after(_TIME_TO_EXIT, code, _LEFT_A_THREAD % name)
        threads.join()
        atexit._run_exitfuncs()  # where an error tracker sends its events, and logs are flushed
        sys.stdout.flush()
    finally:
        os._exit(code)


def _call(jobs: Mapping[str, DeclaredJob], task: Task) -> int:
    with suppress(AttributeError):  # a kill must lose no line
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    orders, supervisor = os.dup(0), _ChildSupervisor(task["job"])
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    if not (call := calls.find(task["call"])):
        return 0
    if not (job := jobs.get(call.job)):
        import_module(task["module"])
        job = declared_jobs()[call.job]
    try:
        with supervisor.active():
            spawn("orders", supervisor.obey, orders)
            job.call(replace(calls.trigger_of(call), logs_errors=True, child=task["child"]))
    except NotRun as not_run:
        if not_run.decision.warns:
            raise
    except Interrupted:
        pass
    except (SystemExit, KeyboardInterrupt) as error:  # its run has logged it
        return exits.code_for(error)
    except Exception:
        logger.exception("%s failed.", printable(call.job))
        return 1
    return 0


class _ChildSupervisor(Supervisor):
    def __init__(self, job: str) -> None:
        super().__init__(job, own_process=True)
        self._is_ended, self._threads = False, JobThreads()

    def obey(self, orders: int) -> None:
        while order := os.read(orders, 1):
            checkpoints.stopping.add(os.getpid())
            if order == END:
                self._is_ended = True  # first, since the job may have a handler that returns
                if os.name == "posix":
                    has_left = os.getpgrp() != os.getpid()  # see `_end_programs`
                    with suppress(ProcessLookupError):
                        os.killpg(os.getpid(), signal.SIGKILL if has_left else signal.SIGTERM)
                else:
                    signal.raise_signal(signal.SIGTERM)

    def exit_for(self, number: int) -> SystemExit:
        self._is_ended = True
        return Ended(exits.SIGNALLED + number)

    def must_stop(self, lease: Lease) -> bool:
        """A run outlasts an outage. Its heartbeat keeps the next one from joining it."""
        return super().must_stop(lease) and held_lock(lease).reached_max_hold

    def wait_for_leftovers(self, lease: Lease) -> None:
        if self._is_ended:
            raise Ended(exits.SIGNALLED + signal.SIGTERM)
        if isinstance(sys.exc_info()[1], Interrupted):
            self._threads.join()  # or they would work on beside the next run
        _end_programs(lease, self._pid)

    def stop_leftovers(self, lease: Lease, code: int) -> bool:
        _end_programs(lease, self._pid)
        if not self._threads.wait(_TIME_FOR_THREADS):
            self.end_process()  # nothing else stops them. The scheduler records the crash.
        return True

    def end_process(self) -> NoReturn:
        exits.flush_briefly()
        if os.name == "posix":
            os.killpg(self._pid, signal.SIGKILL)
        os._exit(exits.LOST)


def _end_programs(lease: Lease, group: int) -> None:
    """End all else in this process's group. It steps out meanwhile, into its parent's."""
    if os.name != "posix" or os.getpid() != group:
        return
    with suppress(PermissionError):  # its parent has been killed
        try:
            os.setpgid(0, os.getpgid(os.getppid()))
            if os.getpgrp() != group:  # a group outside our PID namespace cannot be joined
                end_group(group, lease, lambda: list(reap(-group)))
        finally:
            os.setpgid(0, 0)
