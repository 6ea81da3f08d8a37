import time

from django.conf import settings
from django.core.cache import cache
from django.db import transaction

from django_distlock import current_run, send_once, single_instance

from .models import Event, Order, Report, WarmUp
from .optional_celery import HAS_CELERY, shared_task

# Stand-ins for a slow query, a call to a payment provider, and a PDF renderer.
QUERY_SECONDS = 0.4
PAYMENT_SECONDS = 0.03
RENDER_SECONDS = 0.2


@shared_task
@single_instance(schedule=settings.WARM_UP_SECONDS, recover=2)
def warm_cache() -> None:
    """One node runs each tick. If that node dies, another runs the tick again."""
    time.sleep(QUERY_SECONDS)
    cache.set("events", list(Event.objects.values("name", "seats_left")))
    run = current_run()
    assert run
    WarmUp.objects.create(task_id=run.task_id, node=run.node)


@shared_task
@single_instance(
    key="report:{customer_id}", on_busy="requeue", atomic=True, recover=2, retries=3, retry_delay=1
)
def send_report(customer_id: int) -> None:
    """customers.py schedules it. If it raises, it is tried again after about 1, 2 and 4 s."""
    run = current_run()
    assert run
    assert run.tick
    lines = [f"{event.name}: {event.seats_left} seats left" for event in Event.objects.all()]
    # The tick is in the customer's zone, and a retry keeps it. So this is their date.
    Report.objects.create(customer_id=customer_id, day=run.tick.date(), text="\n".join(lines))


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


@shared_task
@single_instance(key="renderer", limit=3, wait=30, on_busy="requeue")
def render_ticket(order_id: int) -> None:
    """The renderer can take three tickets at once, however many workers there are."""
    order = Order.objects.get(pk=order_id)
    time.sleep(RENDER_SECONDS)
    cache.set(f"ticket:{order_id}", f"{order.event.name}, seat {order.seat}")


@shared_task
@single_instance(
    keys=["tickets:{source_id}", "tickets:{target_id}"], wait=30, on_busy="requeue", atomic=True
)
def move_seats(source_id: int, target_id: int, count: int) -> None:
    """Give unsold seats to another event. Meanwhile, neither event sells a ticket."""
    if not 0 < count <= Event.objects.get(pk=source_id).seats_left:
        raise ValueError(f"Event {source_id} cannot give up {count} seats.")
    for event_id, change in ((source_id, -count), (target_id, count)):
        event = Event.objects.get(pk=event_id)
        event.capacity += change
        event.seats_left += change
        event.save(update_fields=["capacity", "seats_left"])
        _publish_soon(event_id)


@shared_task
@single_instance(key="publish:{event_id}", wait=5, on_busy="requeue")
def publish_seats(event_id: int) -> None:
    """It reads the count as it runs, so one run covers every change before it."""
    cache.set(f"seats:{event_id}", Event.objects.get(pk=event_id).seats_left)


def _publish_soon(event_id: int) -> None:
    if HAS_CELERY:
        send_once(publish_seats.s(event_id), countdown=5)  # one message for a burst of moves
    else:
        transaction.on_commit(lambda: publish_seats(event_id))
