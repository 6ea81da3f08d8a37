"""Several set-ups side by side. Each run is a process, with servers and a broker of its own."""

import json
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests.support.project import OWN_GROUP

_COMMAND = (sys.executable, "-m", "tests.torture")


def share(setups, each, lanes):
    """For each lane, its (set-up, amount) in turn. A set-up is split so that all end together."""
    total, shares = each * len(setups), []
    for lane in range(lanes):
        start, end = total * lane // lanes, total * (lane + 1) // lanes
        parts = (min(end, each * (n + 1)) - max(start, each * n) for n in range(len(setups)))
        shares.append([(name, part) for name, part in zip(setups, parts, strict=True) if part > 0])
    return shares


def run_side_by_side(options):
    """Return the counts of each set-up, and whether any run failed."""
    counts, codes, running = {name: Counter() for name in options.setups}, [], []
    unit = "faults" if options.faults else "seconds"
    mutex, stopped = threading.Lock(), threading.Event()

    def run(name, values):
        with tempfile.NamedTemporaryFile() as file:
            given = [f"--{k}={v}" for k, v in values.items() if v] + [f"--counts={file.name}"]
            with mutex:
                if stopped.is_set():
                    return
                print("Starting", name, *given[:-1], flush=True)
                running.append(child := subprocess.Popen([*_COMMAND, name, *given], **OWN_GROUP))
            codes.append(child.wait())
            with mutex:
                counts[name].update(json.loads(file.read() or "{}").get(name, {}))

    def run_lane(number, parts):
        values = {name: getattr(options, name) for name in ("seconds", "only", "without")}
        for name, amount in parts:  # a seed for each lane, or a split would repeat its faults
            run(name, values | {"seed": str(options.seed + number), unit: amount})

    lanes = share(options.setups, int(getattr(options, unit)), options.jobs)
    with ThreadPoolExecutor(options.jobs) as threads:
        try:
            list(threads.map(run_lane, range(options.jobs), lanes))
        finally:
            with mutex:
                stopped.set()
                for child in running:
                    child.terminate()
    return counts, any(codes)
