"""What a test and its tasks share: a folder, whose path is also the lock's name."""

import os
from pathlib import Path

from django_distlock.models import Run
from tests.support.waiting import Flag, wait_until


class Scene:
    def __init__(self, key):
        self.key = str(key)
        self.gate = Flag(Path(key, "gate"))
        self._notes = Path(key, "notes")

    def note(self, event):
        with self._notes.open("a") as notes:
            notes.write(f"{os.getpid()} {event}\n")

    def events(self):
        return [event for _, event in self._read()]

    def wait_for(self, event):
        """The pid of the process that noted it first."""
        return wait_until(lambda: next((int(p) for p, e in self._read() if e == event), None))

    def work(self):
        self.note("start")
        self.gate.wait()
        self.note("end")
        return "done"

    def runs(self):
        return Run.objects.filter(key=self.key).order_by("pk")

    def statuses(self):
        return list(self.runs().values_list("status", flat=True))

    def _read(self):
        lines = self._notes.read_text().splitlines() if self._notes.exists() else []
        return [line.split(" ", 1) for line in lines]
