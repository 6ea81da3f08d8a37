#!/usr/bin/env python
"""Run the shop on three nodes, kill some in mid-run, and check that no work was lost."""

import argparse
import io
import os
import signal
import sys
import tempfile
from pathlib import Path

import django
from django.core.management import call_command

from showcase.servers import SERVERS, NotInstalled, Server


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def port(text: str) -> int:
    text = text.strip() or "0"
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)


def backend(text: str) -> str:
    name = "".join(text.split()).lower() or "database"
    if name != "database" and name not in SERVERS:
        others = " or ".join(f"{key} (apt package {kind.package})" for key, kind in SERVERS.items())
        raise argparse.ArgumentTypeError(f"unknown backend {text!r}; choose database, {others}")
    return name


def celery(text: str) -> str:
    answer = text.strip().lower() or "yes"
    if answer not in ("yes", "no"):
        raise argparse.ArgumentTypeError(f"unknown value {text!r}; choose yes or no")
    return answer


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--backend", type=backend, default="database", help="database (default), redis or zookeeper"
    )
    parser.add_argument(
        "--celery", type=celery, default="yes", help="yes (default), or no for `distlock scheduler`"
    )
    parser.add_argument("--ticks", type=positive, default=3, help="warm-ups to watch (3)")
    parser.add_argument("--tickets", type=positive, default=100, help="tickets on sale (100)")
    parser.add_argument("--buyers", type=positive, default=150, help="buyers who want one (150)")
    parser.add_argument("--admin", action="store_true", help="serve the admin until Ctrl-C instead")
    parser.add_argument("--port", type=port, default=0, help="the admin's port (a free one)")
    state = parser.add_mutually_exclusive_group()
    state.add_argument("--keep", type=Path, metavar="DIR", help="keep the database and logs here")
    state.add_argument("--check", type=Path, metavar="DIR", help="only judge a run that was kept")
    args = parser.parse_args()
    if args.admin and args.check:
        parser.error("--check starts nothing, so it cannot go with --admin")
    if args.keep and args.keep.exists() and (not args.keep.is_dir() or any(args.keep.iterdir())):
        parser.error(f"--keep needs a new or empty folder, and {args.keep} is not one")
    if args.check and not (args.check / "shop.sqlite3").is_file():
        parser.error(f"{args.check} holds no run; make one with --keep")
    return args


def run(args: argparse.Namespace, state_dir: Path, server: Server | None) -> int:
    # Celery prefers these to the settings, and they may point at someone's real broker.
    for name in [name for name in os.environ if name.startswith("CELERY_")]:
        del os.environ[name]
    os.environ["DJANGO_SETTINGS_MODULE"] = "config.settings"
    os.environ["SHOP_STATE_DIR"] = str(state_dir.resolve())
    os.environ["SHOP_BACKEND"] = args.backend if server else "database"
    os.environ["SHOP_LOCK_SERVER"] = server.address if server else ""
    if args.check:  # judge the story that was played
        args.celery = "yes" if (state_dir / "broker.sqlite3").exists() else "no"
    os.environ["SHOP_CELERY"] = args.celery
    django.setup()

    # These import models, so they have to wait for Django.
    from showcase import admin_site, story
    from showcase.cluster import ClusterError, Interrupted

    if not args.check:
        call_command("migrate", verbosity=0)
        try:
            if args.admin:
                admin_site.serve(server, port=args.port)
            story.play(server, ticks=args.ticks, tickets=args.tickets, buyers=args.buyers)
        except Interrupted as stop:
            print("\nInterrupted. Everything is stopped.")
            return 128 + stop.signum
        except ClusterError as error:
            print(f"\nFAILED: {error}", file=sys.stderr)
            return 1
    return story.verdict()


def main() -> int:
    args = parse_arguments()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # Ticks show as they happen, even in a pipe.
    try:
        server = SERVERS[args.backend]() if args.backend in SERVERS and not args.check else None
        with tempfile.TemporaryDirectory(prefix="distlock-demo-") as temporary:
            return run(args, args.keep or args.check or Path(temporary), server)
    except NotInstalled as error:
        print(error, file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


if __name__ == "__main__":
    sys.exit(main())
