"""The work that users bring: a ticket sale, a crowd of waiters, and a hot lock beside a backup."""

import threading
import time
import uuid
from contextlib import closing
from functools import cache, partial
from statistics import median

from django.db import connection, transaction

from django_distlock import Lock, single_instance
from tests.support.app.models import Counter
from tests.support.locks import wait_for_waiters

from .peers import OURS, lock
from .rig import ratio, show, spread
from .side_by_side import count_pairs

UNRECORDED = "audit=False"
CROWD, HOLD = 300, 0.002


def sell():
    seats = Counter.objects.get(name="seats")
    seats.value += 1
    seats.save()
    Counter.objects.create(name=uuid.uuid4().hex, value=seats.value)


@cache
def seller(library):
    if library in (OURS, UNRECORDED):
        options = {"atomic": True, "wait": 60, "on_busy": "raise", "audit": library == OURS}
        return single_instance(name="sell", **options)(sell)

    def sell_under_a_peer():
        with lock(library), transaction.atomic():
            sell()

    return sell_under_a_peer


def keep_selling(library, start_at, seconds):
    time.sleep(max(start_at - time.monotonic(), 0))
    count = 0
    while time.monotonic() < start_at + seconds:
        seller(library)()
        count += 1
    return count, time.monotonic() - start_at


def sales_a_second(nodes, library, seconds):
    before, start_at = Counter.read("seats"), time.monotonic() + 0.05
    calls = [node.start_on_main_thread(keep_selling, library, start_at, seconds) for node in nodes]
    counts, times = zip(*(call.result() for call in calls), strict=True)
    assert Counter.read("seats") == before + sum(counts), f"{library} sold a seat twice"
    return sum(counts) / max(times)


def sale(rig):
    print("\n8 processes read, update and insert in one transaction: sales a second, and ratio")
    peers = {"postgres": "django-pglock", "redis": "python-redis-lock"}
    for store in rig.stores(*peers):
        with rig.nodes(store, 8) as nodes:
            Counter.objects.create(name="seats", value=0)
            libraries = (OURS, UNRECORDED, peers[store])
            rates = rig.alternate(
                {each: partial(sales_a_second, nodes, each, rig.seconds) for each in libraries}
            )
        for each in libraries:
            versus = "" if each == peers[store] else ratio(rates[each], rates[peers[store]])
            show(f"{store}, {each}", spread(rates[each]), versus)


def hold_briefly():
    with Lock("crowded", wait=None):
        granted = time.monotonic()
        time.sleep(HOLD)
    return granted


def hold_in_a_row(count):
    return [hold_briefly() for _ in range(count)]


def hold_in_threads(count):
    times = []
    threads = [threading.Thread(target=lambda: times.append(hold_briefly())) for _ in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return times


def crowd_passes(nodes):
    with Lock("crowded"):
        calls = [node.start(hold_in_threads, CROWD // len(nodes)) for node in nodes]
        wait_for_waiters("crowded", CROWD)
    return _each_turn([moment for call in calls for moment in call.result(120)])


def _each_turn(times):
    return (max(times) - min(times)) / (len(times) - 1) * 1000


def crowd(rig):
    print(f"\nA 2 ms hold: ms for each turn with no waiter, with {CROWD} in 6 processes, and ratio")
    for store in rig.stores("mariadb", "pgbouncer", "postgres"):
        with rig.nodes(store, 6) as nodes:
            times = rig.alternate(
                {
                    "alone": lambda: _each_turn(nodes[0].call(hold_in_a_row, 100)),
                    "crowd": partial(crowd_passes, nodes),
                }
            )
        alone, crowded = times["alone"], times["crowd"]
        show(store, spread(alone, 1), spread(crowded, 1), ratio(crowded, alone))


def snapshot(rig):
    print("\nPairs a second on one lock: at first, after 35 s beside a snapshot, and after its end")
    for store in rig.stores("postgres"):
        for where, database in (("this", "postgres"), ("another", "template1")):
            with rig.nodes(store, 1) as (node,):
                first = [node.call(count_pairs, OURS, 1) for _ in range(3)]
                login = connection.get_connection_params() | {"dbname": database}
                with closing(connection.Database.connect(**login)) as backup:
                    backup.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
                    beside = [node.call(count_pairs, OURS, 1) for _ in range(35)]
                after = [node.call(count_pairs, OURS, 1) for _ in range(3)]
            figures = (f"{median(each):,.0f}" for each in (first, beside[-3:], after))
            show(f"a snapshot of {where} database", ", ".join(figures))
