import threading

from django.core.management.base import BaseCommand


class TimesOut:
    def __del__(self):
        raise TimeoutError


def work_until_the_exit():
    threading.main_thread().join()
    TimesOut()


class Command(BaseCommand):
    """Leaves a thread that awaits the main one, and then raises inside a `__del__`."""

    def handle(self, **options):
        threading.Thread(target=work_until_the_exit).start()
