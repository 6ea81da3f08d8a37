"""Four safe ways to take a seat, and the bug. Each returns whether it got one.

`manage.py rush` races buyers through each of them.
"""

import time

from django.db.models import F

from django_distlock import Lock, transaction_lock

from .models import Event


def quote_price() -> None:
    """Stands in for any work between the read and the write."""
    time.sleep(0.02)


def unguarded(event_id: int) -> bool:
    event = Event.objects.get(pk=event_id)
    if not event.seats_left:
        return False
    quote_price()
    event.seats_left -= 1
    event.save()
    return True


def with_conditional_update(event_id: int) -> bool:
    available = Event.objects.filter(pk=event_id, seats_left__gt=0)
    return available.update(seats_left=F("seats_left") - 1) == 1


def with_version_check(event_id: int) -> bool:
    while True:
        event = Event.objects.get(pk=event_id)
        if not event.seats_left:
            return False
        quote_price()
        unchanged = Event.objects.filter(pk=event_id, version=event.version)
        if unchanged.update(seats_left=event.seats_left - 1, version=event.version + 1):
            return True


def with_transaction_lock(event_id: int) -> bool:
    with transaction_lock(f"tickets:{event_id}"):
        return unguarded(event_id)


def with_lease(event_id: int) -> bool:
    with Lock(f"tickets:{event_id}") as lease:
        event = Event.objects.get(pk=event_id)
        if not event.seats_left:
            return False
        quote_price()  # no transaction is open
        with lease.atomic():
            event.seats_left -= 1
            event.save()
        return True
