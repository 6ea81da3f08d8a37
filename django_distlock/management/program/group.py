"""Running a program in a process group that does not outlive the lease."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from queue import Empty

from django.core.management.base import CommandError

from django_distlock.locks.lease import Lease
from django_distlock.management.program import exits, terminal, watchdog
from django_distlock.utils import clock
from django_distlock.utils.queues import SignalSafeQueue

_POLL = 0.05
_BEFORE_TERM, _BEFORE_KILL = 1, 5  # for what the command leaves behind


class Group:
    def __init__(self, lease: Lease, *, own_process: bool) -> None:
        self._lease, self._id = lease, 0
        self._own_process = own_process
        self._exit_status: int | None = None
        self._deadline = lease._hold.deadline
        self._signals: SignalSafeQueue[int] = SignalSafeQueue()

    def run(self, argv: list[str]) -> None:
        # What our caller ignores, as nohup does, the command ignores too.
        heard = [
            n for n in (*exits.SIGNALS, signal.SIGTSTP) if signal.getsignal(n) != signal.SIG_IGN
        ]
        script = [sys.executable, "-IS", watchdog.__file__, clock.__file__]
        with ExitStack() as stack:
            stack.enter_context(
                exits.handling([*heard, signal.SIGCHLD], lambda n, _: self._signals.put(n))
            )
            self._watchdog = stack.enter_context(
                subprocess.Popen(script, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)
            )
            stack.callback(self._watchdog.kill)
            process = self._start(argv)
            self._id = process.pid
            stack.callback(self._end)
            # The renewer lets this run before it releases a lost claim.
            self._lease.on_lost(lambda _: self._send(signal.SIGKILL))
            if terminal.offer_terminal(self._id):
                self._send(signal.SIGCONT)  # it may have tried to read already
            code = process.returncode = self._wait()
            self._wait_for_the_rest(_BEFORE_TERM)
            self._send(signal.SIGTERM)
            self._wait_for_the_rest(_BEFORE_KILL)
        self._lease.check()
        if code:
            raise exits.Exit(code if code > 0 else exits.SIGNALLED - code)

    def _start(self, argv: list[str]) -> "subprocess.Popen[bytes]":
        def lead_group() -> None:  # in the child, so that it is never unwatched
            os.setpgid(0, 0)
            self._tell_watchdog(os.getpid())

        lease = self._lease
        env = os.environ | {"DISTLOCK_TOKEN": str(lease.token), "DISTLOCK_EPOCH": str(lease.epoch)}
        try:
            return subprocess.Popen(argv, env=env, close_fds=False, preexec_fn=lead_group)
        except OSError as error:
            code = exits.NOT_FOUND if isinstance(error, FileNotFoundError) else exits.NOT_EXECUTABLE
            message = f"The command could not start (exit code {code}): {error.strerror}."
            raise CommandError(message, returncode=code) from None

    def _wait(self) -> int:
        while True:
            self._tend()
            if self._exit_status is not None:
                return os.waitstatus_to_exitcode(self._exit_status)
            changed, status = os.waitpid(self._id, os.WNOHANG | os.WUNTRACED)
            if changed and not os.WIFSTOPPED(status):
                return os.waitstatus_to_exitcode(status)
            if changed and terminal.answer_stop(self._id, os.WSTOPSIG(status)):
                self._send(signal.SIGKILL if self._lease.lost else signal.SIGCONT)

    def _wait_for_the_rest(self, seconds: float) -> None:
        until = clock.monotonic() + seconds
        while self._send(0) and not self._lease.lost and clock.monotonic() < until:
            self._tend()

    def _tend(self) -> None:
        with suppress(Empty):
            if (number := self._signals.get(timeout=_POLL)) != signal.SIGCHLD:
                self._send(number)
        self._reap()
        hold = self._lease._hold
        if self._watchdog.poll() is not None and not hold.lost:
            hold.lose("the command's watchdog has ended")
        if hold.lost:
            self._send(signal.SIGKILL)
        elif hold.deadline != self._deadline:
            self._deadline = hold.deadline
            self._tell_watchdog(self._id)

    def _reap(self) -> None:
        """As PID 1 or a subreaper we inherit orphans, whose zombies would count as the group's."""
        # Under call_command, children outside the group are the caller's to wait for.
        children = -1 if self._own_process else -self._id
        with suppress(ChildProcessError):
            while True:
                pid, status = os.waitpid(children, os.WNOHANG)
                if not pid:
                    return
                if pid == self._id:
                    self._exit_status = status

    def _tell_watchdog(self, group: int) -> None:
        assert self._watchdog.stdin
        with suppress(BrokenPipeError):
            self._watchdog.stdin.write(f"{group} {self._deadline}\n".encode())

    def _send(self, number: int) -> bool:
        """Whether anyone is left in the group."""
        with suppress(ProcessLookupError, PermissionError):
            if group := self._id:
                os.killpg(group, number)
                return True
        return False

    def _end(self) -> None:
        self._send(signal.SIGKILL)
        terminal.pass_terminal(self._id, os.getpgrp())
        self._id = 0  # the number may be given to another process
