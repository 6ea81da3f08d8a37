"""The demo's scenes, and what it prints."""

from celery import Task
from django.conf import settings

from shop.models import Event, Order
from shop.tasks import sell_ticket, sell_ticket_without_lock

from . import figures
from .cluster import Cluster
from .servers import Server

NODES = ("node-1", "node-2", "node-3")


def play(server: Server | None, *, ticks: int, tickets: int, buyers: int) -> None:
    with Cluster() as cluster:
        if server:
            cluster.start_server(server)
            print(f"Started {server.name} on {server.address} for the locks.")
        print(f"Starting {len(NODES)} nodes, each a Celery worker and beat, on SQLite.")
        for node in NODES:
            cluster.start(node)
        cluster.wait_until(cluster.ready, "the nodes to start")

        print(f"\nThe beats share one schedule: a warm-up every {settings.WARM_UP_SECONDS} s.")
        _warm_up(cluster, ticks)

        print(f"\n{buyers} buyers want {tickets} tickets.")
        print(_row("", "sold", "sold out", "dropped", "oversold"))
        _sale(cluster, figures.WITHOUT_LOCK, sell_ticket_without_lock, tickets, buyers)
        _sale(cluster, figures.WITH_LOCK, sell_ticket, tickets, buyers)

        for node in NODES:
            cluster.kill(node, "beat")
        cluster.wait_until(lambda: not figures.Ticks.count().missed, "every tick to start")


def verdict() -> int:
    """Print the totals and return the exit code."""
    ticks = figures.Ticks.count()
    print(
        f"\nWarm-ups in all: {ticks.ticks} ticks, {ticks.doubled} ran twice, {ticks.missed} missed."
    )
    problems = figures.problems()
    for problem in problems:
        print(f"FAILED: {problem}")
    if not problems:
        print("OK: every tick ran once, and with the lock no seat was sold twice.")
    return 1 if problems else 0


def _warm_up(cluster: Cluster, ticks: int) -> None:
    shown: list[int] = []

    def show(count: int) -> None:
        for _ in range(count):
            ended = figures.warm_up_runs().exclude(status="running").exclude(pk__in=list(shown))
            cluster.wait_until(ended.exists, "a warm-up to end")
            run = ended[0]
            shown.append(run.pk)
            print(f"  {run.tick:%H:%M:%S}  {run.node}  {run.status}")

    show(ticks // 2)

    # The worst moment to die is while holding the lock.
    running = figures.warm_up_runs().filter(status="running")
    holders: list[str] = []

    def find_holder() -> bool:
        holders.extend(running.values_list("node", flat=True))
        return bool(holders)

    cluster.wait_until(find_holder, "a warm-up to begin")
    victim = holders[0]
    cluster.kill(victim)
    print(f"  -- SIGKILL to {victim}, which holds the lock")
    show(ticks - ticks // 2)

    cluster.start(victim)
    cluster.wait_until(cluster.ready, f"{victim} to restart")
    print(f"  -- {victim} is back")


def _sale(cluster: Cluster, name: str, task: Task, tickets: int, buyers: int) -> None:
    event = Event.objects.create(name=name, capacity=tickets, seats_left=tickets)
    for order in Order.objects.bulk_create(Order(event=event) for _ in range(buyers)):
        task.delay(event.pk, order.pk)
    waiting = event.orders.filter(status=Order.Status.WAITING)
    cluster.wait_until(lambda: not waiting.exists(), "every buyer's answer", 60 + buyers / 5)
    sale = figures.Sale.count(event)
    print(_row(name, sale.sold, sale.sold_out, sale.dropped, sale.oversold))


def _row(label: str, *cells: object) -> str:
    return f"  {label:<16}" + "".join(f"{cell:>10}" for cell in cells)
