"""Nodes on this host, each a real Celery worker and a real beat, and their lock server."""

import os
import signal
import sqlite3
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from types import FrameType
from typing import Any

from django.conf import settings

from config import celery_app

from .servers import Server

PROJECT_DIR = Path(__file__).resolve().parent.parent
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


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
        _create_broker()
        for signum in STOP_SIGNALS:
            self._handlers[signum] = signal.signal(signum, self._note_signal)
        return self

    def __exit__(self, *exc_info: object) -> None:
        for node in {node for node, _ in self._processes}:
            self.kill(node)
        for signum, handler in self._handlers.items():
            signal.signal(signum, handler)

    def _note_signal(self, signum: int, frame: FrameType | None) -> None:
        # Raising here could strand a process that has started but is not yet on the list.
        self._signum = signum

    def start_server(self, server: Server) -> None:
        folder = Path(settings.STATE_DIR, server.name.lower())
        folder.mkdir()
        self._spawn(folder.name, "server", server.prepare(folder), folder)
        self.wait_until(server.answers, f"{server.name} to start")

    def start(self, node: str, pool: str = "solo", *extra: str) -> None:
        # The solo and threads pools fork nothing, so killing two pids kills the whole node.
        worker = [f"--pool={pool}", f"--hostname={node}@localhost", "--without-heartbeat", *extra]
        for role, options in {"worker": worker, "beat": []}.items():
            celery = [sys.executable, "-m", "celery", "-A", "config", role, "-l", "INFO"]
            self._spawn(node, role, [*celery, *options], PROJECT_DIR)

    def _spawn(self, node: str, role: str, command: list[str], folder: Path) -> None:
        with self._log(node, role).open("wb") as log:
            self._processes[node, role] = subprocess.Popen(
                command,
                cwd=folder,
                env={**os.environ, "SHOP_NODE": node},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def kill(self, node: str, role: str | None = None) -> None:
        """SIGKILL: the node gets no chance to release anything."""
        keys = [key for key in self._processes if key[0] == node and role in (None, key[1])]
        processes = [self._processes.pop(key) for key in keys]
        for process in processes:
            process.kill()
        for process in processes:
            process.wait()

    def ready(self) -> bool:
        banners = {"worker": b" ready.", "beat": b"beat: Starting"}
        return all(
            banners[role] in self._log(node, role).read_bytes()
            for node, role in self._processes
            if role in banners
        )

    def wait_until(self, condition: Callable[[], object], what: str, timeout: float = 60) -> None:
        deadline = time.monotonic() + timeout
        while True:
            dead = [key for key, process in self._processes.items() if process.poll() is not None]
            # Ctrl-C reaches the nodes too, and that is no failure of theirs.
            if self._signum is not None:
                raise Interrupted(self._signum)
            if dead:
                raise ClusterError(f"A process stopped by itself.\n{self._tails(dead)}")
            if condition():
                return
            if time.monotonic() > deadline:
                tails = self._tails(list(self._processes))
                raise ClusterError(f"Waited {timeout:g} s for {what}.\n{tails}")
            time.sleep(0.05)

    def _log(self, node: str, role: str) -> Path:
        return Path(settings.STATE_DIR, f"{node}.{role}.log")

    def _tails(self, keys: list[tuple[str, str]]) -> str:
        return "\n".join(
            f"{node} {role} | {line}"
            for node, role in keys
            for line in self._log(node, role).read_text(errors="replace").splitlines()[-12:]
        )


def _create_broker() -> None:
    """Make the tables and queues now: nodes that start together would race to."""
    with closing(sqlite3.connect(settings.BROKER_FILE)) as broker:
        broker.execute("PRAGMA journal_mode=WAL")
    with celery_app.connection_for_write() as connection:
        for queue in celery_app.amqp.queues.values():
            queue(connection.default_channel).declare()
