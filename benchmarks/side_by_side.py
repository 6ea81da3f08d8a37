"""One lock, ours and each peer's, in alternating rounds on the same processes and servers."""

import time
from functools import partial
from itertools import pairwise
from statistics import median

from .peers import KAZOOS_PERMIT, LIMIT, OUR_PERMIT, OURS, lock
from .rig import ratio, show, spread

HOLD, SETTLE = 0.001, 0.02


def count_pairs(library, seconds):
    each, count, started = lock(library), 0, time.monotonic()
    while (elapsed := time.monotonic() - started) < seconds:
        with each:
            count += 1
    return count / elapsed


def take_turns(library, start_at, seconds, hold, rest):
    """When it asked, was granted and began to release, on a clock that all processes share."""
    each, turns = lock(library), []
    time.sleep(max(start_at - time.monotonic(), 0))
    while (asked := time.monotonic()) < start_at + seconds:
        with each:
            granted = time.monotonic()
            time.sleep(hold)
            turns.append((granted, time.monotonic(), asked))
        if rest:
            time.sleep(rest)
    return turns


def all_turns(nodes, library, seconds, hold, rest=0):
    start_at = time.monotonic() + 0.05
    calls = [
        node.start_on_main_thread(take_turns, library, start_at, seconds, hold, rest)
        for node in nodes
    ]
    turns = sorted(turn for call in calls for turn in call.result())
    assert all(a[1] <= b[0] for a, b in pairwise(turns)), f"{library} had two holders"
    return turns


def contend(nodes, library, seconds):
    turns = all_turns(nodes, library, seconds, HOLD)
    worst_wait = max(granted - asked for granted, _, asked in turns)
    return len(turns) / (turns[-1][1] - turns[0][0]), worst_wait * 1000


def hand_off(nodes, library, seconds):
    # An odd hold, so that it does not line up with a peer's polling.
    turns = all_turns(nodes, library, seconds, SETTLE * 1.37, SETTLE / 2)
    gaps = [b[0] - a[1] for a, b in pairwise(turns) if b[2] < a[1]]
    return median(gaps) * 1000 if gaps else float("nan")


def pairs(rig):
    print("\nAcquire and release, one process: pairs a second, and ours over theirs")
    peers = {"redis": ["redis-py"], "postgres": ["django-db-mutex"], "zookeeper": ["kazoo"]}
    peers["redlock"] = ["pottery"]
    for store in rig.stores(*peers):
        with rig.nodes(store, 1) as (node,):
            libraries = (OURS, *peers[store])
            rates = rig.alternate(
                {each: partial(node.call, count_pairs, each, rig.seconds) for each in libraries}
            )
        for each in libraries:
            show(f"{store}, {each}", spread(rates[each]), _versus(rates, each))
    for store in rig.stores("redis+table"):
        with rig.nodes(store, 1) as (both,), rig.nodes("postgres", 1) as (table,):
            nodes = {OURS: both, "table": table}
            rates = rig.alternate(
                {
                    name: partial(node.call, count_pairs, OURS, rig.seconds)
                    for name, node in nodes.items()
                }
            )
        show("redis with FALLBACK", spread(rates[OURS]))
        show("the table alone", spread(rates["table"]), _versus(rates, "table"))


def contention(rig):
    print("\n8 processes, 1 ms hold: grants a second, worst wait in ms, and our grants over theirs")
    peers = {
        "redis": ["python-redis-lock", "redis-py"],
        "postgres": ["django-pglock"],
        "zookeeper": ["kazoo"],
        "redlock": ["pottery"],
    }
    for store in rig.stores(*peers):
        with rig.nodes(store, 8) as nodes:
            libraries = (OURS, *peers[store])
            results = rig.alternate(
                {each: partial(contend, nodes, each, rig.seconds) for each in libraries}
            )
        rates = {each: [rate for rate, _ in results[each]] for each in libraries}
        for each in libraries:
            waits = [wait for _, wait in results[each]]
            show(f"{store}, {each}", spread(rates[each]), spread(waits), _versus(rates, each))


def handoff(rig):
    print("\nFrom a release to the one waiter's grant: ms, and ours over theirs")
    for store in rig.stores("redis"):
        with rig.nodes(store, 2) as nodes:
            libraries = (OURS, "python-redis-lock", "redis-py")
            gaps = rig.alternate(
                {each: partial(hand_off, nodes, each, rig.seconds) for each in libraries}
            )
        for each in libraries:
            show(f"{store}, {each}", spread(gaps[each], 2), _versus(gaps, each))


def permits(rig):
    print(f"\nA permit of {LIMIT}, one process: pairs a second, and our permit's time over theirs")
    peers = {"redis": [], "postgres": [], "zookeeper": [KAZOOS_PERMIT]}
    for store in rig.stores(*peers):
        with rig.nodes(store, 1) as (node,):
            kinds = (OURS, OUR_PERMIT, *peers[store])
            rates = rig.alternate(
                {each: partial(node.call, count_pairs, each, rig.seconds) for each in kinds}
            )
        for each in kinds:
            cost = "" if each == OUR_PERMIT else ratio(rates[each], rates[OUR_PERMIT])
            show(f"{store}, {'our Lock' if each == OURS else each}", spread(rates[each]), cost)


def minority(rig):
    print("\nRedlock with one of three servers down: ms for a grant, median and worst")
    for store in rig.stores("redlock"):
        for fault in ("none", "freeze", "kill"):
            with rig.nodes(store, 1) as (node,):
                node.call(time_grants, 0.2)
                server = rig.server(store).members[0]
                getattr(server, fault, lambda: None)()
                times = node.call(time_grants, max(rig.seconds, 3))  # past a request's timeout
                server.start()
            show(f"fault: {fault}", f"{median(times):.2f}", f"{max(times):.1f}")


def time_grants(seconds):
    times, started = [], time.monotonic()
    while (asked := time.monotonic()) < started + seconds:
        with lock(OURS):
            times.append((time.monotonic() - asked) * 1000)
    return times


def _versus(results, library):
    return "" if library == OURS else ratio(results[OURS], results[library])
