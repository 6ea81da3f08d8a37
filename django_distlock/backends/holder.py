"""Who made a claim, and whether that process can be proved dead.

Each claim is stored with a label, which holds the lock's name and the `Holder`.
"""

import json
import os
import socket
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from django_distlock import conf
from django_distlock.utils.text import digest


def _machine() -> str:
    """Equal in two processes only if a pid means the same to both. Empty if we cannot tell."""
    try:
        if os.readlink("/proc/self") != str(os.getpid()):
            return ""  # this /proc belongs to another PID namespace
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        # The host name tells apart virtual machines that were cloned while running.
        return digest(boot, os.readlink("/proc/self/ns/pid"), socket.gethostname())[:16]
    except OSError:
        return ""


MACHINE = _machine()


class Holder(NamedTuple):
    node: str
    pid: int
    task_id: str = ""
    machine: str = ""
    origin: str = ""  # see jobs/origins.py
    held_before: float = 0  # seconds in other stores, before a fallback moved the claim here

    def __str__(self) -> str:
        return f"{self.node} (pid {self.pid})"

    @property
    def is_on_this_host(self) -> bool:
        """Whether this is another process on our own machine."""
        return bool(MACHINE) and self.machine == MACHINE and self.pid != os.getpid()

    @property
    def is_dead(self) -> bool:
        if not self.is_on_this_host:
            return False
        try:
            os.kill(self.pid, 0)
            fields = Path(f"/proc/{self.pid}/stat").read_bytes().rpartition(b")")[2].split()
        except ProcessLookupError:
            return True
        except OSError:
            return False
        state, threads = fields[0], fields[17]
        return state == b"Z" and threads == b"1"


def this_process(task_id: str = "") -> Holder:
    return Holder(conf.node(), os.getpid(), task_id, MACHINE)


@lru_cache(256)
def write_label(name: str, holder: Holder) -> str:
    """What every backend stores beside a claim, as ASCII."""
    return json.dumps([name, *holder])


def read_label(label: str | bytes) -> tuple[str, Holder]:
    name, *holder = json.loads(label)
    return name, Holder(*holder)
