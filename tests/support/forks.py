"""Command lines that start as a fork of a loaded process, for a tenth of a new one's CPU.

Unlike a node, each ends as a program does, with its exit code and its `atexit` handlers.
"""

import gc
import importlib
import json
import os
import queue
import select
import signal
import subprocess
import sys
import threading
from contextlib import suppress

from .project import OWN_GROUP
from .waiting import TIMEOUT


class Fork:
    """Like a `Popen`."""

    def __init__(self, pid):
        self.pid, self.returncode, self.ended = pid, None, threading.Event()

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        if not self.ended.wait(timeout):
            raise subprocess.TimeoutExpired(str(self.pid), timeout)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class Forks:
    """Each fork calls `main()` of `module`, which is imported once."""

    def __init__(self, module):
        pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        self._server = subprocess.Popen(
            [sys.executable, "-m", __name__, module], text=True, **pipes, **OWN_GROUP
        )
        self._asking, self._started, self._running = threading.Lock(), queue.Queue(), {}
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def start(self, log, *arguments):
        """The arguments must suit JSON. The output is appended to the file `log`."""
        with self._asking:
            print(json.dumps([str(log), arguments]), file=self._server.stdin, flush=True)
            return self._started.get(timeout=TIMEOUT)

    def close(self):
        """Kill those that still run."""
        self._server.stdin.close()
        self._listener.join(TIMEOUT)
        self._server.wait(TIMEOUT)
        self._server.stdout.close()

    def _listen(self):
        for pid, code in map(json.loads, self._server.stdout):
            if code is None:
                self._running[pid] = Fork(pid)
                self._started.put(self._running[pid])
            else:
                fork = self._running.pop(pid)
                fork.returncode = code
                fork.ended.set()


def _serve():
    """Return only in a fork, with its request."""
    running = set()
    try:
        while True:
            if select.select([0], [], [], 0.05)[0]:
                if not (request := sys.stdin.readline()):
                    sys.exit()
                if not (pid := os.fork()):
                    running.clear()
                    return json.loads(request)
                running.add(pid)
                print(json.dumps([pid, None]), flush=True)
            while running and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                running.remove(ended[0])
                print(json.dumps([ended[0], os.waitstatus_to_exitcode(ended[1])]), flush=True)
    finally:
        for pid in running:
            os.kill(pid, signal.SIGKILL)


if __name__ == "__main__":
    main = importlib.import_module(sys.argv[1]).main
    gc.freeze()  # or a fork's first full collection copies every page
    log, arguments = _serve()
    os.setpgrp()
    with open(os.devnull) as nothing, open(log, "a") as output:
        for stream, file in enumerate((nothing, output, output)):
            os.dup2(file.fileno(), stream)
    main(*arguments)
