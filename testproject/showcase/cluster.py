"""Nodes on this host, and their lock server. A node is a worker and a beat, or a scheduler."""

import os
import signal
import sqlite3
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn, TypeVar

from django.conf import settings

import config

from .servers import Server

T = TypeVar("T")

NODES = ("node-1", "node-2", "node-3")
PROJECT_DIR = Path(__file__).resolve().parent.parent
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
BANNERS = {"worker": b" ready.", "beat": b"beat: Starting", "scheduler": b"scheduled job"}


class ClusterError(Exception):
    """A process died, or what was awaited never happened."""


class Interrupted(Exception):
    def __init__(self, signum: int) -> None:
        self.signum = signum


class Cluster:
    """A context manager that leaves no process behind. Nodes inherit the environment."""

    def __init__(self) -> None:
        self._processes: dict[tuple[str, str], subprocess.Popen[bytes]] = {}
        self._handlers: dict[int, Any] = {}
        self._signum: int | None = None

    def __enter__(self) -> "Cluster":
        if config.USE_CELERY:
            _create_broker()
        for signum in STOP_SIGNALS:
            self._handlers[signum] = signal.signal(signum, self._note_signal)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._stop_schedulers()
        # The beats first, or one could record our stopping a worker as a crash.
        for role in ("beat", None):
            self._kill([key for key in self._processes if role in (None, key[1])])
        for signum, handler in self._handlers.items():
            signal.signal(signum, handler)

    def _note_signal(self, signum: int, frame: FrameType | None) -> None:
        # Raising here could strand a process that has started but is not yet on the list.
        self._signum = signum

    def start(self, server: Server | None, pool: str = "solo", *worker_options: str) -> None:
        """Start the server and the nodes, and wait until they are ready."""
        if server:
            folder = Path(settings.STATE_DIR, server.name.lower())
            folder.mkdir()
            self._spawn(folder.name, "server", server.prepare(folder), folder)
            self.wait_until(server.answers, f"{server.name} to start")
            print(f"Started {server.name} on {server.address} for the locks.")
        each = "a Celery worker and beat" if config.USE_CELERY else "`manage.py distlock scheduler`"
        print(f"Starting {len(NODES)} nodes on SQLite. Each runs {each}.")
        for node in NODES:
            for role, command in _commands(node, pool, *worker_options).items():
                self._spawn(node, role, [sys.executable, *command], PROJECT_DIR)
        self.wait_until(self._ready, "the nodes to start")

    def _spawn(self, node: str, role: str, command: list[str], folder: Path) -> None:
        with self._log(node, role).open("wb") as log:
            self._processes[node, role] = subprocess.Popen(
                command,
                cwd=folder,
                env={**os.environ, "SHOP_NODE": node, "PYTHONUNBUFFERED": "1"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def kill(self, node: str) -> None:
        """SIGKILL: the node gets no chance to release anything."""
        self._kill([key for key in self._processes if key[0] == node])

    def _kill(self, keys: list[tuple[str, str]]) -> None:
        processes = [self._processes.pop(key) for key in keys]
        for process in processes:
            process.kill()
        for process in processes:
            process.wait()

    def _stop_schedulers(self) -> None:
        """SIGKILL would leave their children. One SIGTERM waits for those, and two end them."""
        schedulers = [each for key, each in self._processes.items() if key[1] == "scheduler"]
        for _ in range(2):
            for process in schedulers:
                process.terminate()
            with suppress(subprocess.TimeoutExpired):
                for process in schedulers:
                    process.wait(10)

    def pids(self) -> dict[str, int]:
        return {" ".join(key): process.pid for key, process in self._processes.items()}

    def _ready(self) -> bool:
        return all(
            BANNERS[role] in self._log(node, role).read_bytes()
            for node, role in self._processes
            if role in BANNERS
        )

    def wait_until(self, condition: Callable[[], T | None], what: str, timeout: float = 60) -> T:
        """Return the condition's first true value. Raise ClusterError if a process dies first."""
        deadline = time.monotonic() + timeout
        while True:
            if dead := self._dead():
                raise ClusterError(f"A process stopped by itself.\n{self._tails(dead)}")
            if value := condition():
                return value
            if time.monotonic() > deadline:
                tails = self._tails(list(self._processes))
                raise ClusterError(f"Waited {timeout:g} s for {what}.\n{tails}")
            time.sleep(0.15)

    def report_deaths(self) -> NoReturn:
        """Until a signal arrives, print each process that stops, and carry on without it."""
        while True:
            for key in self._dead():
                code = self._processes.pop(key).returncode
                if code > 0:  # it failed, and its log says why
                    print(self._tails([key]))
                how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
                print(f"{' '.join(key)} {how}. The admin stays up.")
            time.sleep(0.15)

    def _dead(self) -> list[tuple[str, str]]:
        dead = [key for key, process in self._processes.items() if process.poll() is not None]
        # Ctrl-C reaches the nodes too, and that is no failure of theirs.
        if self._signum is not None:
            raise Interrupted(self._signum)
        return dead

    def _log(self, node: str, role: str) -> Path:
        return Path(settings.STATE_DIR, f"{node}.{role}.log")

    def _tails(self, keys: list[tuple[str, str]]) -> str:
        return "\n".join(
            f"{node} {role} | {line}"
            for node, role in keys
            for line in self._log(node, role).read_text(errors="replace").splitlines()[-12:]
        )


def _commands(node: str, pool: str, *worker_options: str) -> dict[str, list[str]]:
    """Python's arguments for each of a node's processes, by role."""
    if not config.USE_CELERY:
        return {"scheduler": ["manage.py", "distlock", "scheduler"]}
    celery = ["-m", "celery", "-A", "config"]
    # The solo and threads pools fork nothing, so killing two pids kills the whole node.
    worker = [f"--pool={pool}", f"--hostname={node}@localhost", "--without-heartbeat"]
    return {
        "worker": [*celery, "worker", "-l", "INFO", *worker, *worker_options],
        "beat": [*celery, "beat", "-l", "INFO"],
    }


def _create_broker() -> None:
    """Make the tables and queues now: nodes that start together would race to."""
    with closing(sqlite3.connect(settings.BROKER_FILE)) as broker:
        broker.execute("PRAGMA journal_mode=WAL")
    with config.celery_app.connection_for_write() as connection:
        for queue in config.celery_app.amqp.queues.values():
            queue(connection.default_channel).declare()
