"""Every figure of the demo, counted from the database, and the verdict on them."""

from collections import Counter
from dataclasses import dataclass
from datetime import datetime

from django.conf import settings
from django.db.models import QuerySet

from django_distlock.models import Run
from shop.models import Event, Order, WarmUp

WITHOUT_LOCK = "no lock"
WITH_LOCK = "@single_instance"


def warm_up_runs() -> QuerySet[Run]:
    return Run.objects.filter(job="shop.tasks.warm_cache").exclude(status="skipped").order_by("pk")


@dataclass(frozen=True)
class Ticks:
    ticks: int
    doubled: int
    missed: int
    failed: int
    unrecorded: int

    @classmethod
    def count(cls) -> "Ticks":
        # Read first: a warm-up is in the ledger before its body starts.
        bodies = Counter(WarmUp.objects.values_list("task_id", flat=True))
        runs = list(warm_up_runs())
        starts: Counter[datetime | None] = Counter()
        for run in runs:
            # The shop's own notes count too, so the ledger is not its own judge.
            starts[run.tick] += max(1, bodies.pop(run.task_id, 0))
        numbers = {tick.timestamp() // settings.WARM_UP_SECONDS for tick in starts if tick}
        return cls(
            ticks=len(starts),
            doubled=sum(count > 1 for count in starts.values()),
            missed=int(max(numbers) - min(numbers)) + 1 - len(numbers) if numbers else 0,
            failed=sum(run.status == "failed" for run in runs),
            unrecorded=bodies.total(),
        )

    def problems(self) -> list[str]:
        checks = [
            (not self.ticks, "no tick ran"),
            (self.doubled, f"ticks that ran twice: {self.doubled}"),
            (self.missed, f"ticks that were missed: {self.missed}"),
            (self.failed, f"warm-ups that failed: {self.failed}"),
            (self.unrecorded, f"warm-ups that ran without a tick: {self.unrecorded}"),
        ]
        return [message for wrong, message in checks if wrong]


@dataclass(frozen=True)
class Sale:
    capacity: int
    buyers: int
    sold: int
    sold_out: int
    dropped: int
    seats: int

    @classmethod
    def count(cls, event: Event) -> "Sale":
        orders = list(event.orders.all())
        statuses = Counter(order.status for order in orders)
        return cls(
            capacity=event.capacity,
            buyers=len(orders),
            sold=statuses[Order.Status.SOLD],
            sold_out=statuses[Order.Status.SOLD_OUT],
            dropped=statuses[Order.Status.WAITING],
            seats=len({order.seat for order in orders if order.status == Order.Status.SOLD}),
        )

    @property
    def oversold(self) -> int:
        return max(0, self.sold - self.capacity)

    def problems(self) -> list[str]:
        expected = min(self.capacity, self.buyers)
        checks = [
            (self.sold != expected, f"tickets sold: {self.sold}, not {expected}"),
            (self.seats != self.sold, f"tickets for a seat already sold: {self.sold - self.seats}"),
            (self.dropped, f"buyers dropped: {self.dropped}"),
        ]
        return [message for wrong, message in checks if wrong]


def problems() -> list[str]:
    """The sale without a lock is not judged: its result is down to luck."""
    event = Event.objects.filter(name=WITH_LOCK).first()
    sale = Sale.count(event).problems() if event else ["the sale never began"]
    return Ticks.count().problems() + sale
