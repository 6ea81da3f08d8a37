"""Many locks, waiters, rows, entries and names."""

import gc
import resource
import threading
import time
import tracemalloc
from functools import partial

from django.db import connection

from django_distlock import Lock
from django_distlock.beat import Scheduler
from tests.beat.turns import Turns
from tests.support.locks import wait_for_waiters

from . import ledger
from .admin_pages import RUNS
from .overhead import call_job
from .peers import OURS, redis_client
from .rig import show, spread
from .side_by_side import count_pairs

STORES = ("sqlite", "postgres", "mariadb", "redis", "zookeeper")
_kept = []


def keep(count):
    _kept.extend(Lock(f"held-{number}").acquire() for number in range(len(_kept), count))


def size_of_a_lock():
    keep(1)
    tracemalloc.start()
    keep(201)
    gc.collect()
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return size / 200


def keep_with_peer(count):
    import redis_lock

    threading.excepthook = lambda _: None  # a thread dies, with a traceback, for each lost lock
    for number in range(count):
        _kept.append(redis_lock.Lock(redis_client(), f"held-{number}", 3, auto_renewal=True))
        _kept[-1].acquire()


def watch(seconds):
    """How many were lost, the most threads, and the percentage of a core."""
    started, threads = time.process_time(), 0
    for _ in range(seconds * 10):
        time.sleep(0.1)
        threads = max(threads, threading.active_count())
    share = (time.process_time() - started) / seconds * 100
    lost = sum(each.lost if hasattr(each, "lost") else not each.locked() for each in _kept)
    return f"{lost} lost", f"{threads} threads", f"{share:.1f}% of a core"


def held(rig):
    print("\n1,000 locks held for 10 s on a 3 s lease (two of the threads are the benchmark's)")
    for store in rig.stores(*STORES):
        with rig.nodes(store, 1, LEASE=3) as (node,):
            size = node.call(size_of_a_lock)
            node.start(keep, 1000).result(300)
            show(f"{store}, {OURS}", ", ".join(node.call(watch, 10)), f"{size / 1000:.1f} kB each")
    for store in rig.stores("redis"):
        with rig.nodes(store, 1) as (node,):
            node.call(keep_with_peer, 1000)
            show("redis, python-redis-lock", ", ".join(node.call(watch, 10)))


def pass_along(name, waiters, queued):
    """Milliseconds for each grant, as a lock goes down a line of waiting threads."""
    times = []

    def take():
        with Lock(name):
            times.append(time.monotonic())

    threads = [threading.Thread(target=take) for _ in range(waiters)]
    with Lock(name):
        for thread in threads:
            thread.start()
        queued(name, waiters)
        times.append(time.monotonic())
    for thread in threads:
        thread.join()
    return (times[-1] - times[0]) / waiters * 1000


def beat_tick(entries, seconds):
    """Milliseconds of processor time for each tick of one entry, beside others that are idle."""
    schedule = {f"idle-{n}": {"task": "idle", "schedule": 86400} for n in range(entries - 1)}
    turns = Turns()
    app = turns.app(beat_schedule=schedule | {"busy": {"task": "busy", "schedule": 0.05}})
    scheduler = Scheduler(app)
    for _ in range(3):
        time.sleep(scheduler.tick())
    turns.take(turns.queue)
    started, end = time.process_time(), time.monotonic() + seconds
    while time.monotonic() < end:
        time.sleep(scheduler.tick())
    return (time.process_time() - started) / len(turns.take(turns.queue)) * 1000


def growth(rig):
    print("\nAt ten times the size: ms for each operation, in the small case and the large")

    def rounds(call):
        return rig.alternate({"": call})[""]

    for store in rig.stores("postgres", "redis", "zookeeper"):
        with rig.nodes(store, 1) as (node,):
            times = []
            for count in (400, 4000):  # a ZooKeeper session takes few more
                node.start(keep, count).result(600)
                rates = rounds(partial(node.call, count_pairs, OURS, rig.seconds / 2))
                times.append(spread([1000 / rate for rate in rates], 2))
            show(f"{store}, 400 and 4,000 held", *times)
        with rig.nodes(store, 1) as (node,):
            lines = {n: partial(node.call, pass_along, "a", n, wait_for_waiters) for n in (10, 100)}
            show(
                f"{store}, 10 and 100 waiters",
                *(spread(t, 2) for t in rig.alternate(lines).values()),
            )
    for store in rig.stores("postgres"):
        with rig.nodes(store, 1) as (node,):
            times = []
            for runs in (100_000, 1_000_000):
                with connection.cursor() as cursor:
                    cursor.execute("TRUNCATE django_distlock_run, django_distlock_job")
                    ledger.add_runs(RUNS.format(runs=runs))
                    cursor.execute("VACUUM ANALYZE")
                    cursor.execute("CHECKPOINT")
                times.append(
                    spread(rounds(partial(node.call, call_job, "once_per", rig.seconds / 2)), 2)
                )
            show("a job, 100,000 and 1M runs", *times)
            with connection.cursor() as cursor:
                cursor.execute("TRUNCATE django_distlock_run")
            ticks = {n: partial(node.call, beat_tick, n, rig.seconds) for n in (100, 1000)}
            show(
                "a tick, 100 and 1,000 entries",
                *(spread(t, 2) for t in rig.alternate(ticks).values()),
            )


def use_names(start, count):
    """Peak memory afterwards, in MB."""
    for number in range(start, start + count):
        Lock(f"name-{number}").acquire().release()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def names(rig):
    print("\nPeak memory in MB, after a tenth of the distinct names and after all")
    counts = {"redis": 1_000_000, "postgres": 50_000, "zookeeper": 20_000}
    for store in rig.stores(*counts):
        with rig.nodes(store, 1) as (node,):
            tenth = counts[store] // 10
            sizes = [
                node.start(use_names, *span).result(1800)
                for span in ((0, tenth), (tenth, 9 * tenth))
            ]
            show(f"{store}, {counts[store]:,} names", *(f"{size:.1f}" for size in sizes))
