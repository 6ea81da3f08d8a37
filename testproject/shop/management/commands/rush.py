import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from typing import Any

from django.core.management.base import BaseCommand
from django.db import connection

from shop import selling
from shop.models import Event

SEATS, BUYERS = 5, 12
WAYS = (
    selling.unguarded,
    selling.with_conditional_update,
    selling.with_version_check,
    selling.with_transaction_lock,
    selling.with_lease,
)


class Command(BaseCommand):
    help = "Race buyers, each on a connection of its own, through each way of selling."

    def handle(self, *args: Any, **options: Any) -> None:
        for way in WAYS:
            event = Event.objects.create(name=uuid.uuid4().hex, capacity=SEATS, seats_left=SEATS)
            try:
                sold = race(way, event.pk)
            finally:
                event.delete()
            self.stdout.write(f"{way.__name__:24} sold {sold} of {SEATS} seats to {BUYERS} buyers")


def race(way: Callable[[int], bool], event_id: int) -> int:
    start = Barrier(BUYERS, timeout=30)

    def buy(_: int) -> bool:
        try:
            connection.ensure_connection()
            start.wait()
            return way(event_id)
        finally:
            connection.close()

    with ThreadPoolExecutor(BUYERS) as buyers:
        return sum(buyers.map(buy, range(BUYERS)))
