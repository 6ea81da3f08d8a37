import signal
import time

from django.core.management.base import BaseCommand

from django_distlock import current_lease
from django_distlock.locks.lease import held_lock


class SendsSigterm:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)


class LosesLease:
    def __del__(self):
        held_lock(current_lease()).limit_hold(0)
        time.sleep(60)


class Command(BaseCommand):
    """Is interrupted inside a `__del__`, where Python drops what a signal's handler raises."""

    def add_arguments(self, parser):
        parser.add_argument("by", choices=["sigterm", "loss"])

    def handle(self, by, **options):
        {"sigterm": SendsSigterm, "loss": LosesLease}[by]()
        time.sleep(60)
        self.stdout.write("It went on.")
