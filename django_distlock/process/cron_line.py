"""Calling the job of `run_locked`, under a supervisor."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace

from django.db import connections

from django_distlock.jobs.spec import JobSpec
from django_distlock.jobs.triggers import Trigger
from django_distlock.locks.lease import Lease, held_lock
from django_distlock.models import Run
from django_distlock.process import exits
from django_distlock.process.job_threads import JobThreads
from django_distlock.process.supervisor import Supervisor
from django_distlock.runs.job_run import JobRun
from django_distlock.runs.verdicts import Skipped
from django_distlock.signals import run_finished
from django_distlock.utils.logs import BackgroundLogger

logger = BackgroundLogger()

_TIME_TO_LEAVE_THE_QUEUE = 1.0  # a silent server would hold up a waiter's withdrawal
_TIME_FOR_THREADS = 0.2


class CronLine(Supervisor):
    """Calls the job with a trigger. It may be called again until the command has begun.

    Args:
        command: A management command to call in this process, or a program's arguments.
        exit_timer: Given if the process ends with `run_locked`. The lock then also covers the
            command's threads.
    """

    def __init__(
        self,
        spec: JobSpec,
        command: Callable[[], object] | list[str],
        exit_timer: Callable[[], AbstractContextManager[None]] | None,
        *,
        own_process: bool,
        standby: bool,
    ) -> None:
        super().__init__(spec.name, own_process=own_process)
        self._spec, self._command, self._exit_timer = spec, command, exit_timer
        self.is_standby, self._calling = standby, False
        self.wait = spec.lock_options.wait  # for the next call
        self._threads: JobThreads | None = None

    def __call__(self, trigger: Trigger, lease: Lease | None = None) -> Skipped | None:
        trigger = replace(trigger, status_after=self._status_after)
        options = self._spec.lock_options._replace(wait=self.wait)
        if options.holder:
            options = options._replace(holder=options.holder._replace(task_id=trigger.task_id))
        spec = replace(self._spec, lock_options=options)
        self._calling = True
        try:
            return JobRun(spec, spec.name, trigger, lease).run(self._body)
        finally:
            self._calling = False

    def _body(self) -> None:
        if self._exit_timer:  # one that was opened at start-up may not have survived the wait
            connections.close_all()
        try:
            if isinstance(self._command, list):
                return self.run_program(self._command)
            if self._exit_timer and threading.current_thread() is threading.main_thread():
                self._threads = JobThreads()
            self._command()
        except SystemExit as error:
            if self.is_standby and error.code == exits.SIGNALLED + signal.SIGTERM:
                raise exits.Exit(0) from None
            raise

    def _status_after(self, error: BaseException) -> str | None:
        stopped_early = isinstance(error, exits.Exit) and not (error.code or self.has_begun)
        return "skipped" if stopped_early else None

    @contextmanager
    def watch(self, run: Run, lease: Lease) -> Iterator[Callable[[], None]]:
        with (self._exit_timer or nullcontext)(), super().watch(run, lease) as has_returned:
            yield has_returned

    def exit_for(self, number: int) -> SystemExit:
        # SIGTERM is the usual way to end a standby, so it is no failure.
        code = 0 if self.is_standby and number == signal.SIGTERM else exits.SIGNALLED + number
        if self._exit_timer and not (self._calling or self.has_begun):
            exits.end_after(_TIME_TO_LEAVE_THE_QUEUE, code)
        return exits.Exit(code)

    def wait_for_leftovers(self, lease: Lease) -> None:
        if self._threads and not lease.lost:
            self._threads.join()

    def stop_leftovers(self, lease: Lease, code: int) -> bool:
        """Only the end of the process stops a thread. A release would let the next holder join it.

        So the process ends once the run is recorded, and leaves the lock to expire.
        """
        if self._threads:
            with suppress(*exits.INTERRUPTIONS):
                self._threads.wait(_TIME_FOR_THREADS)
        if not (running := self._threads.running() if self._threads else []):
            return True

        def end(**_: object) -> None:
            if threading.current_thread() is threading.main_thread():  # not a job in those threads
                logger.warning(
                    "%s The process ends and leaves the lock to expire, since threads still run: "
                    "%s.",
                    held_lock(lease).error() if lease.lost else exits.Exit(code),
                    ", ".join(sorted(thread.name for thread in running)),
                )
                exits.end_now(code)

        run_finished.connect(end, weak=False)
        return False
