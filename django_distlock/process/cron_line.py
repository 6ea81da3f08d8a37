"""Calling the job of `run_locked`, so that a fatal signal leaves a record and frees the lock."""

import signal
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import replace

from django.db import connections

from django_distlock.jobs.spec import JobSpec
from django_distlock.jobs.triggers import Trigger
from django_distlock.locks.lease import Lease
from django_distlock.locks.lock import current_lease
from django_distlock.process import exits
from django_distlock.runs.job_run import JobRun
from django_distlock.runs.verdicts import Skipped
from django_distlock.utils.threads import spawn

GuardExit = Callable[[], AbstractContextManager[None]]

_TERMINATED = exits.SIGNALLED + signal.SIGTERM
_TIME_TO_LEAVE_THE_QUEUE = 1.0


class Call:
    """Calls the job with a trigger. It may be called again until the command has begun.

    `whole_process` is true if the process ends with `run_locked`.
    """

    def __init__(
        self,
        spec: JobSpec,
        body: Callable[[Lease], None],
        guard_exit: GuardExit,
        *,
        whole_process: bool,
        standby: bool,
    ) -> None:
        self._spec, self._body, self._guard_exit = spec, body, guard_exit
        self._whole_process, self._standby = whole_process, standby
        self.wait = spec.lock_options.wait  # for the next call
        self._calling = self._began = self._ended = False

    def __call__(self, trigger: Trigger, lease: Lease | None = None) -> Skipped | None:
        trigger = replace(trigger, status_after=self._status_after)
        options = self._spec.lock_options._replace(wait=self.wait)
        if options.holder:
            options = options._replace(holder=options.holder._replace(task_id=trigger.task_id))
        spec = replace(self._spec, lock_options=options)
        self._calling = True
        try:
            return JobRun(spec, spec.name, trigger, lease).run(self._run_body)
        finally:
            self._calling = False

    def began(self) -> bool:
        return self._began

    def handling_signals(self) -> AbstractContextManager[None]:
        return exits.handling_fatal_signals(self._on_signal)

    def _run_body(self) -> None:
        lease = current_lease()
        assert lease
        if self._whole_process:  # one that was opened at start-up may not have survived the wait
            connections.close_all()
        self._began = True
        try:
            with self._guard_exit():
                self._body(lease)
        except SystemExit as error:
            if self._standby and error.code == _TERMINATED:
                raise exits.Exit(0) from None
            raise
        finally:
            self._ended = True

    def _on_signal(self, number: int) -> None:
        if not self._ended:
            # SIGTERM is the usual way to end a standby, so it is no failure.
            code = 0 if self._standby and number == signal.SIGTERM else exits.SIGNALLED + number
            if self._whole_process and not self._calling:
                with suppress(RuntimeError):  # no thread can start
                    spawn("stop", _end_soon, code)
            raise exits.Exit(code)

    def _status_after(self, error: BaseException) -> str | None:
        stopped_early = isinstance(error, exits.Exit) and not (error.code or self._began)
        return "skipped" if stopped_early else None


def _end_soon(code: int) -> None:
    """A waiting process withdraws its claim as it exits, which a silent server would hold up."""
    time.sleep(_TIME_TO_LEAVE_THE_QUEUE)
    exits.end_now(code)
