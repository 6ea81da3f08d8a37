"""What happened, as lines of JSON that many processes append to one file."""

import json
import os
import threading
from collections import defaultdict
from contextlib import contextmanager
from types import SimpleNamespace

from django_distlock.utils.clock import monotonic


class History:
    def __init__(self, path):
        self.path = path
        self._events, self._bytes_read = defaultdict(list), 0

    def note(self, event, **facts):
        # One write, so that a kill leaves no half line. All processes share this clock.
        line = json.dumps({"event": event, "at": monotonic(), "pid": os.getpid(), **facts})
        with open(self.path, "ab", buffering=0) as file:
            file.write(f"{line}\n".encode())

    @contextmanager
    def noting_stalls(self):
        """A machine that is too busy to run this thread may not run the beats either."""
        over = threading.Event()

        def watch():
            last = monotonic()
            while not over.wait(0.05):
                if monotonic() > last + 0.3:
                    self.note("stall", began=last)
                last = monotonic()

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            over.set()

    def follow(self, kind, over):
        """Yield each event of this kind as it is noted, until `over` is set."""
        with self.path.open() as file:
            file.seek(0, os.SEEK_END)
            line = ""
            while not over.is_set():
                line += file.readline()
                if not line.endswith("\n"):
                    over.wait(0.02)
                    continue
                if line.startswith(f'{{"event": "{kind}"'):
                    yield SimpleNamespace(**json.loads(line))
                line = ""

    def read(self):
        """Lists of events, by their kind. Parsing it all each time would hold up the relays."""
        with self.path.open("rb") as file:
            file.seek(self._bytes_read)
            lines = file.read().split(b"\n")[:-1]
        for line in lines:
            event = SimpleNamespace(**json.loads(line))
            self._events[event.event].append(event)
            self._bytes_read += len(line) + 1
        return self._events
