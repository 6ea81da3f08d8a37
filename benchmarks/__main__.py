"""Measures django-distlock beside its peers, on servers that it starts and stops."""

import argparse
import os
import platform
from contextlib import closing
from importlib import import_module
from pathlib import Path

import django

_MODULES = {
    **dict.fromkeys(("pairs", "contention", "handoff", "permits", "minority"), "side_by_side"),
    **dict.fromkeys(("sale", "celery_sale", "crowd", "snapshot"), "real_work"),
    "jobs": "overhead",
    **dict.fromkeys(("held", "growth", "names"), "scale"),
    "scrape": "scrape",
    "ways": "ways",
    **dict.fromkeys(("burst", "idle", "memory"), "scheduler"),
    **dict.fromkeys(("one_offs", "backlog"), "stored"),
}
PARTS = tuple(_MODULES)


def part(text):
    if text.strip().lower() not in PARTS:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(PARTS)}")
    return text.strip().lower()


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", type=part, help=f"of {', '.join(PARTS)} (all)")
    parser.add_argument("--rounds", type=int, default=7, help="for each figure (7)")
    parser.add_argument("--seconds", type=float, default=1, help="in each round (1)")
    parser.add_argument("--only", default="", help="only the stores with this in their name")
    parser.add_argument("--runs", type=int, default=10_000, help="in `memory` (10000)")
    args = parser.parse_args()
    if args.rounds < 1 or args.runs < 1 or not args.seconds > 0:
        parser.error("--rounds, --runs and --seconds must be above 0")
    os.environ["DJANGO_SETTINGS_MODULE"] = "benchmarks.settings"
    paths = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]  # for the scheduler
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    django.setup()
    from .rig import Rig

    print(
        f"Python {platform.python_version()}, Django {django.__version__}, {os.cpu_count()} cores."
    )
    print(f"Medians of {args.rounds} alternating rounds, with the lowest and highest in brackets.")
    with closing(Rig(args.rounds, args.seconds, args.only.strip().lower(), args.runs)) as rig:
        for name in args.parts or PARTS:
            getattr(import_module(f"benchmarks.{_MODULES[name]}"), name)(rig)


if __name__ == "__main__":
    main()
