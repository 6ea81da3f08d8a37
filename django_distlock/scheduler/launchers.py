"""The two ways to start a scheduler's child: fork a copy of the loaded project, or spawn one."""

import gc
import json
import logging
import os
import signal
import socket
import stat
import subprocess
import sys
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from logging.handlers import QueueHandler, SysLogHandler, TimedRotatingFileHandler
from typing import Any, NoReturn

from django.conf import settings
from django.core.cache import caches

from django_distlock.db import compat
from django_distlock.process import exits
from django_distlock.process.programs import reap
from django_distlock.utils.threads import spawn

Task = dict[str, Any]  # what a child is to do, as JSON

_VARIABLE = "_DISTLOCK_CHILD"
_LONGEST_MESSAGE = 65536


class Launcher(ABC):
    """Starts children, each in a process group of its own, so that Ctrl-C reaches none of them."""

    is_broken = False
    on_exit: Callable[[], object] = staticmethod(lambda: None)

    @abstractmethod
    def launch(self, task: Task, stdin: int, output: int | None = None) -> int:
        """Return the child's pid. `output` takes the place of its stdout and its stderr."""

    @abstractmethod
    def exit_code(self, pid: int) -> int | None:
        """None while it runs. A code is given once."""

    def note_exit(self, pid: int, code: int) -> None:  # noqa: B027
        """Someone else has waited for a child of this process."""

    def close(self) -> None:  # noqa: B027
        """Launch nothing more."""


def can_fork() -> bool:
    """macOS's own libraries do not survive a fork. Nor do a log queue's thread and TCP syslog."""
    for handler in _log_handlers():
        is_syslog = isinstance(handler, SysLogHandler) and handler.socktype == socket.SOCK_STREAM
        if is_syslog or isinstance(handler, QueueHandler):
            return False
    return hasattr(os, "fork") and sys.platform != "darwin"


def _log_handlers() -> set[logging.Handler]:
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    return {handler for each in loggers for handler in getattr(each, "handlers", ())}


def _reopen_log_files() -> None:
    """They may have been rotated since the project was loaded."""
    for handler in _log_handlers():
        with suppress(OSError):
            if isinstance(handler, logging.FileHandler) and handler.mode == "a":
                handler.close()  # its next record opens it
            if isinstance(handler, TimedRotatingFileHandler):
                written_at = os.path.getmtime(handler.baseFilename)
                handler.rolloverAt = handler.computeRollover(int(written_at))


class Spawner(Launcher):
    """Runs `distlock scheduler` anew for each child, which finds its task in `spawned_task`."""

    def __init__(self, *, from_command_line: bool) -> None:
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._environment = dict(os.environ)
        self._command = [sys.executable, *sys.orig_argv[1:]]  # with whatever manage.py sets up
        if not from_command_line:
            if not settings.SETTINGS_MODULE:
                raise ValueError("The scheduler's children need a settings module to import.")
            self._command = [sys.executable, "-m", "django", "distlock", "scheduler"]
            self._environment["DJANGO_SETTINGS_MODULE"] = settings.SETTINGS_MODULE
            self._environment["PYTHONPATH"] = os.pathsep.join(sys.path)

    def launch(self, task: Task, stdin: int, output: int | None = None) -> int:
        process = subprocess.Popen(
            self._command,
            env=self._environment | {_VARIABLE: json.dumps(task)},
            stdin=stdin,
            stdout=output,
            stderr=output,
            preexec_fn=getattr(os, "setpgrp", None),
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self._processes[process.pid] = process
        return process.pid

    def exit_code(self, pid: int) -> int | None:
        if (code := self._processes[pid].poll()) is not None:
            del self._processes[pid]
        return code

    def note_exit(self, pid: int, code: int) -> None:
        if process := self._processes.get(pid):
            process.returncode = code


def spawned_task() -> Task | None:
    """In a spawned child, its task. Its own children get none."""
    return json.loads(os.environ.pop(_VARIABLE, "null"))  # type: ignore[no-any-return]


class Forker(Launcher):
    """Forks a template at once, while we have no thread. The template forks each child."""

    def __init__(self, main: Callable[[Task], NoReturn]) -> None:
        compat.close_connections_and_pools()
        caches.close_all()
        sys.stdout.flush()
        sys.stderr.flush()
        self._requests, requests = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._news, news = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if not (template := os.fork()):
            try:
                self._requests.close()
                self._news.close()
                _Template(requests, news).serve(main)
            finally:
                os._exit(0)
        requests.close()
        news.close()
        for ours in (self._requests, self._news):
            ours.settimeout(None)  # the project may have set a default
        self._codes: dict[int, int] = {}
        spawn("children", self._listen, template)

    def launch(self, task: Task, stdin: int, output: int | None = None) -> int:
        given = [stdin] if output is None else [stdin, output, output]
        socket.send_fds(self._requests, [json.dumps(task).encode()], given)
        reply = self._requests.recv(_LONGEST_MESSAGE).decode()
        if not reply.isdigit():
            raise OSError(reply or "The process that forks children has ended.")
        return int(reply)

    def exit_code(self, pid: int) -> int | None:
        return self._codes.pop(pid, None)

    def close(self) -> None:
        self._requests.close()

    def _listen(self, template: int) -> None:
        with self._news:
            while message := self._news.recv(_LONGEST_MESSAGE):
                self._codes.update([json.loads(message)])
                self.on_exit()
        self.is_broken = True
        self.on_exit()
        with suppress(ChildProcessError):  # the daemon may have reaped it
            os.waitpid(template, 0)


class _Template:
    """It runs none of the project's code, and ends after its scheduler and its last child."""

    def __init__(self, requests: socket.socket, news: socket.socket) -> None:
        self._requests, self._news = requests, news
        os.setsid()
        # A service manager may signal every process of a unit.
        self._handlers = {n: signal.signal(n, lambda *_: None) for n in exits.SIGNALS}
        self._handlers[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, self._report_exits)
        _disconnect_sockets()
        for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
            finalizer.atexit = False  # or the first child to exit removes a shared temporary folder
        for each in gc.get_objects():
            if type(each) is threading.Condition:  # or notify() wakes a thread that the fork lost
                each._waiters.clear()  # type: ignore[attr-defined]
        gc.freeze()  # so that a collection in a child copies none of these pages

    def serve(self, main: Callable[[Task], NoReturn]) -> None:
        self._requests.settimeout(1)  # a signal that comes just before a read does not end it
        while True:
            try:
                task, given, *_ = socket.recv_fds(self._requests, _LONGEST_MESSAGE, 3)
                if not task:
                    break
                self._requests.send(self._fork(main, json.loads(task), given).encode())
            except TimeoutError:
                continue
            except OSError:  # the scheduler has been killed
                break
        with suppress(ChildProcessError):
            while True:  # a child needs our process group: see `child._end_programs`
                os.wait()

    def _fork(self, main: Callable[[Task], NoReturn], task: Task, given: list[int]) -> str:
        try:
            pid = os.fork()
            with suppress(OSError):  # both do it, so that neither has to wait for the other
                os.setpgid(pid, pid)
            for target, descriptor in enumerate(() if pid else given):
                os.dup2(descriptor, target)
        except OSError as error:
            return str(error)
        finally:
            for descriptor in given:
                os.close(descriptor)
        if pid:
            return str(pid)
        self._requests.close()
        self._news.close()
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        _reopen_log_files()
        main(task)

    def _report_exits(self, *_: object) -> None:
        for ended in reap(-1):
            with suppress(OSError):  # the scheduler has been killed
                self._news.send(json.dumps(ended).encode())


def _disconnect_sockets() -> None:
    """Put a closed connection in place of each that the project opened as it loaded.

    Children that shared one would read each other's replies, and a listener would keep its port.
    """
    standard = {os.fstat(descriptor).st_ino for descriptor in (1, 2)}  # journald's are sockets
    closed, peer = socket.socketpair()
    peer.close()
    with closed:
        for descriptor in map(int, os.listdir("/dev/fd")):
            with suppress(OSError):
                found = os.fstat(descriptor)
                if stat.S_ISSOCK(found.st_mode) and found.st_ino not in standard:
                    with socket.socket(fileno=os.dup(descriptor)) as inherited:
                        if inherited.type == socket.SOCK_STREAM:
                            os.dup2(closed.fileno(), descriptor, inheritable=False)
