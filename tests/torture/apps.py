"""Prepares a scheduler, a child or a standby, each of which starts from a command line."""

import atexit
import faulthandler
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
        threading.Thread(target=_follow_clock, args=[Path("clock")], daemon=True).start()


def _follow_clock(file):
    """Keep the wall clock wrong by the seconds that the file states."""
    offset, travel = "", None
    while True:
        if (wanted := file.read_text()) not in ("", offset):
            import time_machine  # only now, since it is slow to import

            if travel:
                travel.stop()
            offset, travel = wanted, time_machine.travel(time.time() + float(wanted))
            travel.start()
        time.sleep(0.2)
