"""Runs real nodes under a seeded schedule of faults, and judges what they did."""

import argparse
import json
import logging
import os
import random
import shutil
import signal
import sys
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path

import django
import pytest


def parse_arguments(setups, sabotage):
    def setup(text):
        if text.strip().lower() not in setups:
            raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(setups)}")
        return text.strip().lower()

    parser = argparse.ArgumentParser(prog="python -m tests.torture", description=__doc__)
    add = parser.add_argument
    add("setups", nargs="*", type=setup, help=f"of {', '.join(setups)} (all)")
    add("--seed", type=int, default=random.randrange(10**6), help="of the faults (a new one)")
    add("--faults", type=int, help="for each set-up (200, or with --seconds as many as fit)")
    add("--seconds", type=float, help="the most to spend on its faults (600)")
    add("--only", default="", metavar="TEXT", help="only the faults with this in their name")
    add("--without", metavar="TEXT", help="none of the faults with this in their name")
    add("--sabotage", choices=sabotage, help="switch off a safeguard, to see the checker fail")
    add("--soak", type=float, metavar="MINUTES", help="no faults: watch for leaks under load")
    add("--jobs", type=int, default=1, metavar="N", help="runs side by side (1)")
    add("--counts", type=Path, help=argparse.SUPPRESS)  # where one of those leaves its counts
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be 1 or more")
    if options.jobs > 1 and (options.soak or options.sabotage or options.faults == 0):
        parser.error("--jobs needs faults, and goes with neither --soak nor --sabotage")
    options.setups = list(dict.fromkeys(options.setups or setups))
    if options.seconds is None:
        options.seconds, options.faults = 600, 200 if options.faults is None else options.faults
    return options


def main():
    for name in [name for name in os.environ if name.startswith("CELERY_")]:
        del os.environ[name]  # they may point at someone's real broker
    os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
    paths = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]  # for the programs
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    django.setup()
    from .lanes import run_side_by_side
    from .report import table
    from .sabotage import SABOTAGE
    from .setups import SETUPS

    options = parse_arguments(SETUPS, SABOTAGE)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if not options.counts:
        print(f"Seed {options.seed}", flush=True)
    counts, failed = (run_side_by_side if options.jobs > 1 else run_in_turn)(options)
    if options.counts:
        options.counts.write_text(json.dumps(counts))
    elif not options.sabotage:
        print(table({name: each for name, each in counts.items() if each}))
        if missing := [name for name in options.setups if not counts.get(name)]:
            print("NOT RUN to the end:", *missing)
        print("FAILED: see above." if failed else "Passed.")
    return failed


def run_in_turn(options):
    """Return the counts of each set-up, and whether any run failed."""
    from tests.support import nodes
    from tests.support.rabbitmq import RabbitMQ
    from tests.support.servers import Servers

    from .run import run

    results, failed = {}, False
    nodes.context.set_forkserver_preload(["tests.support.preload", "tests.torture.actors"])
    logging.getLogger("django_distlock").setLevel(logging.ERROR)
    logging.getLogger("kazoo").setLevel(logging.CRITICAL)
    with closing(Servers()) as servers:
        for name in options.setups:
            folder = Path(tempfile.mkdtemp(prefix=f"distlock-torture-{name}-"))
            try:
                # RabbitMQ hands a dead worker's message on at once.
                broker = None if options.sabotage else servers.get(RabbitMQ)
                verdict = run(name, folder, broker, options)
            except pytest.skip.Exception as missing:
                print(f"{name}: NOT RUN. {missing}", flush=True)
                shutil.rmtree(folder)
                failed = True
                continue
            results[name] = verdict.counts + Counter(violations=len(verdict.violations))
            counts = ", ".join(
                f"{count:,} {what}" for what, count in verdict.counts.items() if count
            )
            print(f"{name}: {len(verdict.violations)} violations; {counts}", flush=True)
            if verdict.violations:
                failed = True
                kinds = {line.partition(":")[0]: line for line in verdict.violations[::-1]}
                print(
                    "The first of each kind:",
                    *kinds.values(),
                    f"The history and logs are in {folder}",
                    sep="\n",
                )
            else:
                shutil.rmtree(folder)
    return results, failed


if __name__ == "__main__":
    sys.exit(main())
