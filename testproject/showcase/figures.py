"""Every figure of the demo, counted from the database, and the verdict on them."""

from collections import Counter
from dataclasses import dataclass

from django.conf import settings
from django.db.models import QuerySet

from django_distlock.models import Run
from shop.models import Customer, Event, Order, WarmUp

WITHOUT_LOCK = "no lock"
WITH_LOCK = "@single_instance"
LAST_TICKET = "the last ticket"


def warm_up_runs() -> QuerySet[Run]:
    return _started().filter(job="shop.tasks.warm_cache")


def report_runs() -> QuerySet[Run]:
    return _started().filter(job="shop.tasks.send_report")


def sale_runs(event: Event) -> QuerySet[Run]:
    return _started().filter(key=f"tickets:{event.pk}")


def _started() -> QuerySet[Run]:
    return Run.objects.exclude(status=Run.Status.SKIPPED).order_by("pk")


def was_recovered(runs: QuerySet[Run]) -> bool:
    """Whether a run crashed, and each that did was then finished by another node."""
    crashed, succeeded = (runs.filter(status=status) for status in ("crashed", "succeeded"))
    return bool(crashed) and all(
        succeeded.filter(task_id=run.task_id, tick=run.tick).exclude(node=run.node).exists()
        for run in crashed
    )


@dataclass(frozen=True)
class Ticks:
    due: int
    succeeded: int
    doubled: int
    unrecorded: int

    @classmethod
    def count(cls) -> "Ticks":
        """A tick has succeeded if both the ledger and the shop's own notes say so."""
        notes = Counter(WarmUp.objects.values_list("task_id", flat=True))
        runs = list(warm_up_runs())
        if runs and runs[-1].status == Run.Status.RUNNING:  # the demo's end cut it short
            notes.pop(runs.pop().task_id, 0)
        finished: Counter[int] = Counter()  # by the tick's number
        for run in runs:
            number = int(run.tick.timestamp()) // settings.WARM_UP_SECONDS
            finished[number] += notes.pop(run.task_id, 0) if run.status == "succeeded" else 0
        successes = Counter(run.tick for run in runs if run.status == "succeeded")
        return cls(
            due=max(finished) - min(finished) + 1 if finished else 0,
            succeeded=sum(count > 0 for count in finished.values()),
            doubled=max(sum(n > 1 for n in each.values()) for each in (finished, successes)),
            unrecorded=notes.total(),
        )

    @property
    def missed(self) -> int:
        return self.due - self.succeeded

    def problems(self) -> list[str]:
        checks = [
            (self.doubled, f"ticks that ran twice: {self.doubled}"),
            (self.missed, f"ticks that were missed: {self.missed}"),
            (self.unrecorded, f"warm-ups that the ledger does not show: {self.unrecorded}"),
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
    seats_left: int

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
            seats_left=Event.objects.get(pk=event.pk).seats_left,
        )

    @property
    def oversold(self) -> int:
        return max(0, self.sold - self.capacity)

    def problems(self) -> list[str]:
        expected, unsold = min(self.capacity, self.buyers), self.capacity - self.sold
        checks = [
            (self.sold != expected, f"tickets sold: {self.sold}, not {expected}"),
            (self.seats != self.sold, f"tickets for a seat already sold: {self.sold - self.seats}"),
            (self.seats_left != unsold, f"seats left: {self.seats_left}, not {unsold}"),
            (self.dropped, f"buyers dropped: {self.dropped}"),
        ]
        return [message for wrong, message in checks if wrong]


def problems(*, with_sales: bool) -> list[str]:
    """The sale without a lock is not judged: its result is down to luck."""
    found = Ticks.count().problems() + _report_problems()
    if not was_recovered(warm_up_runs()):
        found.append(f"no other node finished the killed node's tick. {_why_not()}".rstrip())
    for name in (WITH_LOCK, LAST_TICKET) if with_sales else ():
        if not (event := Event.objects.filter(name=name).first()):
            return [*found, "a sale never began"]
        found += Sale.count(event).problems()
        if name == LAST_TICKET and not was_recovered(sale_runs(event)):
            found.append("no other node finished the killed node's order")
    return found


def _report_problems() -> list[str]:
    """A demo that runs through a customer's 08:00 sends more than their first report."""
    found, succeeded = [], report_runs().filter(status=Run.Status.SUCCEEDED)
    for customer in Customer.objects.all():
        due = succeeded.filter(key=f"report:{customer.pk}").values("tick").order_by().distinct()
        if (sent := customer.reports.count()) != (expected := max(due.count(), 1)):
            found.append(f"reports to {customer}: {sent}, not {expected}")
    return found


def _why_not() -> str:
    """The ledger's reason for skipping the recovery of a tick, if it has one."""
    crashed = warm_up_runs().filter(status=Run.Status.CRASHED).values("task_id")
    skip = Run.objects.filter(task_id__in=crashed, status=Run.Status.SKIPPED).last()
    return skip.reason if skip else ""
