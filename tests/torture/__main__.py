"""Runs real nodes under a seeded schedule of faults, and judges what they did."""

import argparse
import logging
import os
import random
import shutil
import signal
import sys
import tempfile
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
    options = parser.parse_args()
    options.setups = options.setups or list(setups)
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
    from tests.support import nodes
    from tests.support.rabbitmq import RabbitMQ
    from tests.support.servers import Servers

    from .run import run
    from .sabotage import SABOTAGE
    from .setups import SETUPS

    options, failed = parse_arguments(SETUPS, SABOTAGE), False
    nodes.context.set_forkserver_preload(["tests.support.preload", "tests.torture.actors"])
    logging.getLogger("django_distlock").setLevel(logging.ERROR)
    logging.getLogger("kazoo").setLevel(logging.CRITICAL)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print(f"Seed {options.seed}", flush=True)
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
    return failed


if __name__ == "__main__":
    sys.exit(main())
