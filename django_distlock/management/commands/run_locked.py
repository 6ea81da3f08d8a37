import argparse
import sys
from datetime import datetime
from typing import Any

from django.core.management import get_commands, load_command_class
from django.core.management.base import BaseCommand, CommandError, CommandParser

from django_distlock.common.text import suggestion
from django_distlock.errors import LockLost, LockUnavailable
from django_distlock.jobs.outcomes import Skipped
from django_distlock.jobs.pipeline import run_job
from django_distlock.jobs.spec import JobSpec, Trigger
from django_distlock.jobs.ticks import UTC
from django_distlock.locks.terms import Terms

EXIT_USAGE, EXIT_UNAVAILABLE, EXIT_LOST = 2, 69, 75


class Command(BaseCommand):
    help = (
        "Run a management command on one node only. Exits with the command's code; 0 if it was "
        "skipped, 69 if the backend is unavailable and 75 if the lock was lost. "
        "Example: run_locked --once-per '0 3 * * *' clearsessions"
    )
    # The wrapped command runs the checks that it needs.
    requires_system_checks = []
    _called_from_command_line: bool

    def add_arguments(self, parser: CommandParser) -> None:
        add = parser.add_argument
        add("--name", help="The job's name and lock. Default: the command's name.")
        add("--wait", default="0", metavar="S", help="How long to wait: 90, 90s, 5m or 1h.")
        add("--once-per", metavar="SPEC", help="Start once per duration or cron line.")
        add("--min-interval", metavar="S", help="Skip if it last started less than this ago.")
        add("--lease", metavar="S", help="How long the lock outlives a dead holder.")
        add("--max-hold", metavar="S", help="Give the lock up after this long.")
        add("--backend", default="default", metavar="ALIAS", help="An alias of DISTLOCK.")
        add("--skip-exit-code", type=int, default=0, metavar="N", help="Exit code if skipped.")
        add("args", nargs=argparse.REMAINDER, metavar="COMMAND [ARG ...]")

    def handle(self, *args: str, **options: Any) -> None:
        trigger = Trigger(datetime.now(UTC))
        argv = list(args[1:] if args[:1] == ("--",) else args)
        try:
            spec = _spec(argv, options)
        except (TypeError, ValueError) as error:
            raise CommandError(error, returncode=EXIT_USAGE) from None
        body = self._management_command(argv)
        try:
            result = run_job(spec, spec.name, trigger, body)
        except LockUnavailable as error:
            raise CommandError(error, returncode=EXIT_UNAVAILABLE) from None
        except LockLost as error:
            raise CommandError(error, returncode=EXIT_LOST) from None
        if isinstance(result, Skipped):
            if options["verbosity"] > 1:  # cron mails whatever is printed
                self.stdout.write(f"Skipped: {result.reason}")
            if options["skip_exit_code"]:
                sys.exit(options["skip_exit_code"])

    def _management_command(self, argv: list[str]) -> Any:
        """The call to make. Mistakes are found here, before they can use up a tick."""
        name, commands = argv[0].strip(), get_commands()
        if name not in commands:
            raise CommandError(f"Unknown command {name!r}. {suggestion(name, commands)}")
        command: Any = load_command_class(commands[name], name)
        command._called_from_command_line = self._called_from_command_line
        options = vars(command.create_parser("manage.py", name).parse_args(argv[1:]))
        args = options.pop("args", ())
        if not self._called_from_command_line:
            options.update(stdout=self.stdout._out, stderr=self.stderr._out)
        return lambda: command.execute(*args, **options)


def _spec(argv: list[str], options: dict[str, Any]) -> JobSpec:
    if not argv:
        raise ValueError("Give a command to run, such as: run_locked clearsessions")
    if not 0 <= options["skip_exit_code"] <= 255:
        raise ValueError("--skip-exit-code must be between 0 and 255.")
    return JobSpec.parse(
        argv[0].strip() if options["name"] is None else options["name"],
        Terms.parse(options["wait"], options["lease"], options["max_hold"], options["backend"]),
        once_per=options["once_per"],
        min_interval=options["min_interval"],
    )
