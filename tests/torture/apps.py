"""Prepares a scheduler, a child, a standby or a cron line."""

import atexit
import faulthandler
import os
import signal
import threading
import time
from pathlib import Path

from django.apps import AppConfig
from django.conf import settings

from django_distlock.backends import holder


class TortureConfig(AppConfig):
    name = "tests.torture"

    def ready(self):
        from .notes import start_noting, this

        start_noting(Path("..", "history.jsonl"))
        # On a busy machine, Python takes many seconds to start, and to end after its last thread.
        this.history.note("ready", node=settings.DISTLOCK_NODE)
        atexit.register(this.history.note, "exiting")
        faulthandler.register(signal.SIGUSR2)
        holder.MACHINE = settings.DISTLOCK_NODE
        _Clock(Path("clock"))


class _Clock:
    """Keeps the wall clock wrong by the seconds that a file states."""

    def __init__(self, file):
        self._file, self._offset, self._travel, self._forks = file, "", None, 0
        self._adjust()  # here, so that no fork copies half an import
        self._follow()
        os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self):
        self._forks += 1
        if self._forks == 2:  # a child. The first copy is the template, which has no threads.
            self._follow()

    def _follow(self):
        def follow():
            while True:
                self._adjust()
                time.sleep(0.2)

        threading.Thread(target=follow, daemon=True).start()

    def _adjust(self):
        if (wanted := self._file.read_text()) not in ("", self._offset):
            import time_machine  # only now, since it is slow to import

            if self._travel:
                self._travel.stop()
            self._offset, self._travel = wanted, time_machine.travel(time.time() + float(wanted))
            self._travel.start()
