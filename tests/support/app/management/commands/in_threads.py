import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from django.core.management.base import BaseCommand, CommandError

# It is never shut down, so its worker stays when the work is done.
executor = ThreadPoolExecutor(1, "worker")
# A signal in the middle of submit() would leave a worker that its executor does not know.
submitted = threading.Event()


def work():
    submitted.wait()
    os.write(1, b"working\n")
    os.read(0, 1)
    os.write(1, b"done\n")


class Command(BaseCommand):
    help = "Work in a thread until there is input."

    def add_arguments(self, parser):
        parser.add_argument("how", choices=["thread", "daemon", "executor"])
        parser.add_argument("then", choices=["join", "return", "fail", "hang"])

    def handle(self, how, then, **options):
        if how == "executor":
            join = executor.submit(work).result
        else:
            thread = threading.Thread(target=work, name="worker", daemon=how == "daemon")
            thread.start()
            join = thread.join
        submitted.set()
        if then == "join":
            join()
        elif then == "fail":
            raise CommandError("It failed.")
        elif then == "hang":
            time.sleep(60)
