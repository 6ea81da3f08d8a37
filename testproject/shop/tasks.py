import time

from django.conf import settings
from django.core.cache import cache

from django_distlock import current_run, single_instance

from .models import Event, Order, WarmUp
from .optional_celery import shared_task

# Stand-ins for a slow query and for a call to a payment provider.
QUERY_SECONDS = 0.4
PAYMENT_SECONDS = 0.03


@shared_task
@single_instance(schedule=settings.WARM_UP_SECONDS, recover=2)
def warm_cache() -> None:
    """One node runs each tick. If that node dies, another runs the tick again."""
    time.sleep(QUERY_SECONDS)
    cache.set("events", list(Event.objects.values("name", "seats_left")))
    run = current_run()
    assert run
    WarmUp.objects.create(task_id=run.task_id, node=run.node)


@shared_task(acks_late=True, reject_on_worker_lost=True)
@single_instance(key="tickets:{event_id}", wait=30, on_busy="requeue", atomic=True, recover=2)
def sell_ticket(event_id: int, order_id: int) -> None:
    """Buyers of one event take turns. If a node dies in mid-sale, another finishes the order."""
    _sell(event_id, order_id)


@shared_task
def sell_ticket_without_lock(event_id: int, order_id: int) -> None:
    """The bug, for comparison: two workers read the same count and sell the same seat."""
    _sell(event_id, order_id)


def _sell(event_id: int, order_id: int) -> None:
    event = Event.objects.get(pk=event_id)
    order = Order.objects.get(pk=order_id)
    if order.status != Order.Status.WAITING:
        return  # A broker may deliver a message again.
    if event.seats_left:
        time.sleep(PAYMENT_SECONDS)
        event.seats_left -= 1
        event.save(update_fields=["seats_left"])
        order.status = Order.Status.SOLD
        order.seat = event.capacity - event.seats_left
    else:
        order.status = Order.Status.SOLD_OUT
    order.save()
