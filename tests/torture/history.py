"""What happened, as lines of JSON that many processes append to one file."""

import json
import os
from collections import defaultdict
from types import SimpleNamespace

from django_distlock.common.clock import monotonic


class History:
    def __init__(self, path):
        self.path = path

    def note(self, event, **facts):
        # One write, so that a kill leaves no half line. All processes share this clock.
        line = json.dumps({"event": event, "at": monotonic(), "pid": os.getpid(), **facts})
        with open(self.path, "ab", buffering=0) as file:
            file.write(f"{line}\n".encode())

    def read(self):
        """Lists of events, by their kind."""
        events = defaultdict(list)
        for line in self.path.read_text().split("\n")[:-1]:
            event = SimpleNamespace(**json.loads(line))
            events[event.event].append(event)
        return events
