"""`manage.py distlock run`: one call of a declared job, in this process."""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

from django.core.management.base import CommandError

from django_distlock import signals
from django_distlock.errors import LockBusy, LockLost, LockUnavailable
from django_distlock.jobs import registry
from django_distlock.jobs.triggers import Trigger
from django_distlock.locks.lease import Lease, held_lock
from django_distlock.models import Run
from django_distlock.operations.by_hand import check_needs_no_arguments, find_declared
from django_distlock.process import exits
from django_distlock.process.supervisor import end_process_unless
from django_distlock.utils.text import describe, printable, scrub
from django_distlock.utils.threads import spawn


class _Lost(SystemExit):
    """Interrupts a job whose lease is lost. `except Exception` does not catch it."""


class ForegroundRun:
    """Calls a job, stops it on a signal or a lost lease, and turns its end into an exit code.

    Args:
        typed: The job's name, as the operator typed it.
        own_process: False under `call_command`, whose process must never be ended.

    Raises:
        LookupError: This process has no such job.
        ValueError: The job needs arguments.
    """

    def __init__(self, typed: str, *, own_process: bool) -> None:
        registry.autodiscover()  # first, since only a `tasks` module may import Celery
        eager = sys.modules.get("celery") and import_module("django_distlock.celery.eager")
        tasks = eager.load_tasks() if eager else []
        self.job = job = find_declared(typed)
        self._name, self._own_process, self._pid = job.spec.name, own_process, os.getpid()
        self._call: Callable[[Trigger], object] = job.call
        required = job.required_arguments
        if eager and (task := eager.find_task(tasks, job)):
            self._call = partial(eager.call, task, job)
            required = eager.required_arguments(task, job)
        check_needs_no_arguments(self._name, required)
        self._run: Run | None = None  # the latest, since a Celery task may retry
        self._loss: LockLost | None = None
        self._ended = threading.Event()
        # Not SIGTERM, for which the job may have a handler that lets it go on.
        on_main_thread = threading.current_thread() is threading.main_thread()
        self._alarm = getattr(signal, "SIGURG", None) if on_main_thread else None

    def run(self, trigger: Trigger, write_error: Callable[[str], None]) -> Run:
        """Return the run if it succeeded. Otherwise raise CommandError or SystemExit."""
        trigger = replace(trigger, status_after=lambda error: "lost" if self._loss else None)
        try:
            with self._watching(trigger.task_id):
                self._call(trigger)
        except BaseException as error:
            raise self._exit_for(self._loss or error, write_error) from None
        assert self._run
        if self._run.status != Run.Status.SUCCEEDED:
            ending = f"{self._name}: {self._run.status}. {self._run.reason}"
            raise CommandError(printable(ending), returncode=exits.LOST if self._loss else 1)
        return self._run

    def _exit_for(self, error: BaseException, write_error: Callable[[str], None]) -> BaseException:
        if isinstance(error, KeyboardInterrupt) and self._own_process:
            return SystemExit(exits.code_for(error))
        if isinstance(error, CommandError) or not isinstance(error, Exception):
            return error
        if isinstance(error, LockUnavailable):
            return CommandError(printable(error), returncode=exits.UNAVAILABLE)
        if isinstance(error, (LockBusy, LockLost)):
            return CommandError(printable(error), returncode=exits.code_for(error))
        write_error(scrub("".join(traceback.format_exception(error))))
        return CommandError(printable(f"{self._name} failed. {describe(error)}"))

    @contextmanager
    def _watching(self, task_id: str) -> Iterator[None]:
        def note(run: Run, **kwargs: Any) -> None:
            if (run.job, run.task_id) == (self._name, task_id):
                self._run = run

        with ExitStack() as stack:
            stack.enter_context(exits.handling_fatal_signals(self._on_signal))
            stack.enter_context(exits.interrupting(filter(None, [self._alarm]), self._on_alarm))
            stack.callback(self._ended.set)
            for sent, receiver in (
                (signals.run_started, note),
                (signals.run_skipped, note),
                (signals.lease_lost, self._on_lost),
            ):
                sent.connect(receiver)
                stack.callback(sent.disconnect, receiver)
            yield

    def _is_recording_its_end(self) -> bool:
        return bool(self._run and self._run.status not in (Run.Status.RUNNING, Run.Status.RETRIED))

    def _on_signal(self, number: int) -> None:
        if not self._is_recording_its_end():
            raise exits.Exit(exits.SIGNALLED + number)

    def _on_alarm(self, *_: object) -> None:
        if self._loss and not self._is_recording_its_end():
            raise _Lost(str(self._loss))

    def _on_lost(self, lease: Lease, **kwargs: Any) -> None:
        held = held_lock(lease)
        is_ours = self._run and held.claim.id == self._run.claim and os.getpid() == self._pid
        if not is_ours or self._is_recording_its_end():
            return
        self._loss = held.error()
        if self._alarm and (main := threading.main_thread().ident):
            signal.pthread_kill(main, self._alarm)
        if self._own_process:
            spawn("stop-job", end_process_unless, self._stops_within, lease, self._run)

    def _stops_within(self, seconds: float) -> bool:
        return self._ended.wait(seconds) or self._is_recording_its_end()
