import signal
import time

from django.core.management.base import BaseCommand


class SendsSigterm:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)


class Command(BaseCommand):
    """Gets SIGTERM inside a `__del__`, where Python drops what the signal's handler raises."""

    def handle(self, **options):
        SendsSigterm()
        time.sleep(60)
