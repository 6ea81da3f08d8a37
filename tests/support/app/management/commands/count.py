import signal
import sys
import time
from contextlib import suppress

from django.core.management.base import BaseCommand

from django_distlock import current_lease
from tests.support.app.models import Counter


class Command(BaseCommand):
    def add_arguments(self, parser):
        parser.add_argument("--name", default="n")
        parser.add_argument("--by", type=int, default=1)
        parser.add_argument("--exit", type=int, default=0)
        parser.add_argument("--hang", choices=["plainly", "stubbornly", "until-sigterm"])

    def handle(self, name, by, hang, **options):
        current_lease().check()
        terms = []
        if hang == "until-sigterm":
            signal.signal(signal.SIGTERM, lambda *_: terms.append(True))
        Counter.write(Counter.read(name) + by, name)
        self.stdout.write(f"{name} is {Counter.read(name)}")
        self.stdout.flush()
        while hang and not terms:
            with suppress(BaseException if hang == "stubbornly" else Exception):
                time.sleep(0.02 if hang == "until-sigterm" else 60)
        if terms:
            self.stdout.write("shutting down")
            self.stdout.flush()
            sys.stdin.readline()
        if options["exit"]:
            sys.exit(options["exit"])
