import signal
import threading
import time

from django.core.management.base import BaseCommand

from django_distlock import current_lease
from django_distlock.locks.lease import held_lock
from tests.support.waiting import wait_until


class SendsSigterm:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)


class LosesLease:
    def __del__(self):
        held_lock(current_lease()).limit_hold(0)
        time.sleep(60)


class TimesOut:
    def __del__(self):
        raise TimeoutError


def time_out_during_the_wait_for_threads():
    wait_until(lambda: threading._SHUTTING_DOWN)
    TimesOut()


class Command(BaseCommand):
    """Has an exception raised inside a `__del__`, where Python drops it."""

    def add_arguments(self, parser):
        parser.add_argument("by", choices=["sigterm", "loss", "other-thread"])

    def handle(self, by, **options):
        if by == "other-thread":
            threading.Thread(target=time_out_during_the_wait_for_threads).start()
            return
        {"sigterm": SendsSigterm, "loss": LosesLease}[by]()
        time.sleep(60)
        self.stdout.write("It went on.")
