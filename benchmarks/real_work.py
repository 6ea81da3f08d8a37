"""The work that users bring: a ticket sale, a crowd of waiters, and a hot lock beside a backup."""

import threading
import time
from contextlib import closing
from functools import cache, partial
from itertools import product
from statistics import median

from celery import Celery
from django.db import connection, transaction

from django_distlock import Lock, single_instance
from tests.support.app.models import Counter
from tests.support.celery_cluster import redis_broker, start_worker, wait_until_ready
from tests.support.locks import wait_for_waiters
from tests.support.waiting import wait_until

from .peers import OURS, lock
from .rig import ratio, show, spread
from .scheduler import project_for
from .selling import sell
from .side_by_side import count_pairs

UNRECORDED = "audit=False"
PEERS = {"postgres": "django-pglock", "redis": "python-redis-lock"}
CROWD, HOLD = 300, 0.002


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
    for store in rig.stores(*PEERS):
        with rig.nodes(store, 8) as nodes:
            Counter.objects.create(name="seats", value=0)
            libraries = (OURS, UNRECORDED, PEERS[store])
            rates = rig.alternate(
                {each: partial(sales_a_second, nodes, each, rig.seconds) for each in libraries}
            )
        for each in libraries:
            versus = "" if each == PEERS[store] else ratio(rates[each], rates[PEERS[store]])
            show(f"{store}, {each}", spread(rates[each]), versus)


def queued_sales_a_second(app, task, argument, count):
    """The messages are sent first, and then moved to the worker's queue all at once."""
    before = Counter.read("seats")
    for _ in range(count):
        app.send_task(task, [argument], queue="held")
    with app.connection_for_write() as broker:
        broker.default_channel.client.rename("held", "celery")
    wait_until(lambda: Counter.read("seats") > before)
    first, started = Counter.read("seats"), time.monotonic()
    while (sold := Counter.read("seats")) < before + count * 0.9:
        time.sleep(0.05)
    rate = (sold - first) / (time.monotonic() - started)
    wait_until(lambda: Counter.read("seats") == before + count)
    return rate


def celery_sale(rig):
    print("\nThe same sale through a prefork worker of four: sales a second, and ratio")
    for store, reuses in product(rig.stores(*PEERS), (None, 1000)):
        values = {"CELERY_BROKER_URL": redis_broker(rig.server("redis").port)["CELERY_BROKER_URL"]}
        values["CELERY_DB_REUSE_MAX"] = reuses
        values["CELERY_IMPORTS"] = ["benchmarks.box_office.tasks"]
        with (
            project_for(rig, store, "tests.support.app", **values) as project,
            Celery(broker=values["CELERY_BROKER_URL"], set_as_current=False) as app,
        ):
            Counter.objects.create(name="seats", value=0)
            wait_until_ready(start_worker(project, "worker", "--concurrency=4"))
            measure, peer = partial(queued_sales_a_second, app), PEERS[store]
            count = max(round(300 * rig.seconds), 50)
            rates = rig.alternate(
                {
                    OURS: partial(measure, "ours", 1, count),
                    peer: partial(measure, "theirs", peer, count),
                }
            )
        print(f"  With {'kept connections' if reuses else 'a login for each task, as by default'}:")
        show(f"{store}, {OURS}", spread(rates[OURS]), ratio(rates[OURS], rates[peer]))
        show(f"{store}, {peer}", spread(rates[peer]))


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
