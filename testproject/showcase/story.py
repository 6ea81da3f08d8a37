"""The demo's scenes, and what it prints."""

import os
import signal
from collections.abc import Callable
from typing import Any
from zoneinfo import ZoneInfo

from django.conf import settings
from django.db.models import QuerySet

from config import USE_CELERY
from django_distlock.models import Run, Schedule
from shop.customers import sign_up
from shop.models import Customer, Event, Order
from shop.tasks import sell_ticket, sell_ticket_without_lock

from . import breakpoints, figures
from .cluster import Cluster
from .servers import Server

ZONES = ("Asia/Tokyo", "Europe/Berlin", "America/Chicago")


def play(server: Server | None, *, ticks: int, tickets: int, buyers: int) -> None:
    with Cluster() as cluster:
        cluster.start(server)
        _reports(cluster)
        _schedule(cluster, ticks)
        if USE_CELERY:  # orders arrive through its queue
            _rush(cluster, tickets, buyers)
            _one_order(cluster)


def verdict() -> int:
    """Print the totals and return the exit code."""
    ticks = figures.Ticks.count()
    print(
        f"\nOf {ticks.due} ticks in all, {ticks.succeeded} succeeded. "
        f"{ticks.doubled} ran twice, {ticks.missed} missed."
    )
    problems = figures.problems(with_sales=USE_CELERY)
    for problem in problems:
        print(f"FAILED: {problem}")
    if problems:
        return 1
    if USE_CELERY:
        print("OK: two nodes died, no work was lost, and with the lock no seat was sold twice.")
    else:
        print("OK: a node died, and no work was lost.")
    return 0


def sign_customers_up() -> list[Customer]:
    """The first of their reports fails once."""
    breakpoints.set_at(breakpoints.MAIL_DOWN)
    return [sign_up(f"{zone.partition('/')[2]} office", zone) for zone in ZONES]


def _reports(cluster: Cluster) -> None:
    print(
        "\nThree customers sign up. Each gets a report now, and daily at 08:00 in their own zone."
    )
    print('@single_instance(retries=3) and add_schedule(..., "0 8 * * *", timezone=...)')
    customers = {f"report:{customer.pk}": customer for customer in sign_customers_up()}
    timeline = Timeline(cluster, figures.report_runs(), lambda run: f"{customers[run.key]!s:<14}")
    timeline.show(len(customers) + 1)
    for name, customer in customers.items():
        due = Schedule.objects.get(name=name).next_run
        local = due.astimezone(ZoneInfo(customer.timezone))
        print(f"  {customer!s:<14}  next at {local:%H:%M %Z}, which is {due:%H:%M %Z}")


def _schedule(cluster: Cluster, ticks: int) -> None:
    seconds = settings.WARM_UP_SECONDS
    print(f"\nEvery {seconds} s, one node warms the cache.")
    print(f"@single_instance(schedule={seconds}, recover=2)")
    runs = figures.warm_up_runs()
    timeline = Timeline(cluster, runs, lambda run: f"tick {run.tick:%H:%M:%S}")
    before = (ticks - 1) // 2
    timeline.show(before)
    breakpoints.set_at(breakpoints.WARM_UP_STARTED)
    timeline.kill_at(breakpoints.WARM_UP_STARTED, "in mid-run")
    timeline.show(ticks - before)


def _rush(cluster: Cluster, tickets: int, buyers: int) -> None:
    print(f"\n{buyers} buyers rush for {tickets} tickets.")
    print(_row("", "sold", "sold out", "dropped", "oversold"))
    ways = {figures.WITHOUT_LOCK: sell_ticket_without_lock, figures.WITH_LOCK: sell_ticket}
    for name, task in ways.items():
        event = _open_sale(name, task, tickets, buyers)
        waiting = event.orders.filter(status=Order.Status.WAITING)
        cluster.wait_until(lambda w=waiting: not w.exists(), "every answer", 60 + buyers / 5)
        sale = figures.Sale.count(event)
        print(_row(name, sale.sold, sale.sold_out, sale.dropped, sale.oversold))


def _one_order(cluster: Cluster) -> None:
    print("\nOne buyer orders the last ticket for another show.")
    print("@single_instance(key=..., atomic=True, recover=2)")
    breakpoints.set_at(breakpoints.SEAT_TAKEN)
    event = _open_sale(figures.LAST_TICKET, sell_ticket, tickets=1, buyers=1)
    order = event.orders.get()
    timeline = Timeline(cluster, figures.sale_runs(event), lambda run: f"order {order.pk}")
    timeline.kill_at(breakpoints.SEAT_TAKEN, "between taking the seat and saving the order")
    timeline.show(1)


def _open_sale(name: str, task: Any, tickets: int, buyers: int) -> Event:
    event = Event.objects.create(name=name, capacity=tickets, seats_left=tickets)
    for order in Order.objects.bulk_create(Order(event=event) for _ in range(buyers)):
        task.delay(event.pk, order.pk)
    return event


def _row(label: str, *cells: object) -> str:
    return f"  {label:<16}" + "".join(f"{cell:>10}" for cell in cells)


class Timeline:
    """Prints a line for each of some runs, as it ends."""

    def __init__(self, cluster: Cluster, runs: QuerySet[Run], label: Callable[[Run], str]) -> None:
        self._cluster, self._runs, self._label = cluster, runs, label
        self._shown: list[int] = []
        self._killed: Run | None = None

    def show(self, count: int) -> None:
        for _ in range(count):
            run = self._cluster.wait_until(self._ended().first, "a run to end")
            took_over = self._killed and self._killed.task_id == run.task_id
            note = "recovered" if took_over else run.reason if run.status == "retried" else ""
            self._print(run, f"{run.status}  <- {note}" if note else run.status)

    def kill_at(self, point: str, moment: str) -> None:
        """Kill the node whose run stops at that breakpoint."""
        run = self._cluster.wait_until(lambda: breakpoints.stopped_at(point), f"a run at {point}")
        self.show(self._ended().count())
        self._cluster.kill(run.node)
        if not USE_CELERY:  # the run is in the scheduler's child, which would outlive it
            os.kill(run.pid, signal.SIGKILL)
        self._killed = run
        self._print(run, f"KILLED {moment}")

    def _ended(self) -> QuerySet[Run]:
        return self._runs.exclude(status=Run.Status.RUNNING).exclude(pk__in=self._shown)

    def _print(self, run: Run, outcome: str) -> None:
        self._shown.append(run.pk)
        print(f"  {self._label(run)}  {run.node}  {outcome}")
