"""The project of the scheduler's benchmarks. It is slow to import. Its jobs only note the time."""

import time

JOBS = 200
PERIOD = 30  # seconds between bursts. Procrastinate's come halfway between ours.
IMPORT_TIME = 3


def note_start(tick):
    late = time.time() - tick
    with open(f"starts-{tick:.0f}", "a") as file:
        file.write(f"{late}\n")
