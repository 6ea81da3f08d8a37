"""A `Semaphore` and a `MultiLock` keep the promises of a `Lock`, on every store."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import transaction

from django_distlock import Lock, LockBusy, LockLost, MultiLock, Semaphore, current_lease
from django_distlock.backends import get_backend
from tests.support.app.models import Counter
from tests.support.locks import holder, state, wait_for_waiters
from tests.support.stores import STORES
from tests.support.waiting import stays_true, wait_until

# Both kinds are made of exclusive claims, for which these stores add nothing to the others.
pytestmark = pytest.mark.stores(*(set(STORES) - {"postgres-pool", "zookeeper+table"}))

LEASE = 2
networked = pytest.mark.stores(exclude=["sqlite", "redis+table"])


def only_permit(**options):
    return Semaphore("s", 1, **options)


def pair(**options):
    return MultiLock(["b", "a"], **options)


each_kind = pytest.mark.parametrize("kind", [only_permit, pair])


def take(kind, **options):
    return kind(**options).acquire()


def permit(limit, **options):
    return Semaphore("s", limit, **options).acquire()


def is_free(kind):
    with ThreadPoolExecutor(1) as thread:
        lease = thread.submit(kind().try_acquire).result()
    if lease:
        lease.release()
    return lease is not None


def held_names():
    return sorted(lock.name for lock in get_backend("default").inspect())


@each_kind
def test_it_is_renewed_and_is_free_within_a_lease_of_a_death(node, kind):
    a = node("web-7", lease=LEASE)
    dead = a.call(take, kind)
    stays_true(lambda: not is_free(kind), LEASE * 1.2)
    with pytest.raises(LockBusy, match="web-7"):
        take(kind, wait=0.05)
    assert all((lock.expires_in or 0) <= LEASE for lock in get_backend("default").inspect())
    a.kill()

    with kind(wait=10) as lease:
        assert lease.token > dead.token
        assert current_lease() is lease
    assert held_names() == []


def write(lease):
    with lease.atomic():
        Counter.write(1)


@each_kind
def test_a_frozen_holder_is_told_and_cannot_write(store, node, kind):
    a = node(lease=LEASE)
    stale = a.call(take, kind)
    store.freeze_outside_a_write(a)
    with kind(wait=10) as fresh:
        a.thaw()
        assert stale.lost
        with pytest.raises(LockLost):
            a.call(write, stale)
        stale.release()
        assert (is_free(kind), fresh.lost, Counter.read()) == (False, False, 0)


def hold_until_told(kind, holding, told):
    lease = take(kind)
    lease.on_lost(lambda lost: lost is lease and told.set())
    holding.set()
    return lease


@networked
@each_kind
def test_a_holder_that_is_cut_off_is_told_before_the_next_is_granted(node, flag, kind):
    a, told = node(lease=LEASE, relay=True), flag()
    stale = a.call(hold_until_told, kind, flag(), told)
    a.relay.silence()
    with kind(wait=10):
        assert stale.lost
    told.wait()


@each_kind
def test_it_waits_for_the_callers_commit_and_ends_at_max_hold(store, kind):
    with transaction.atomic():
        with kind():
            pass
        assert held_names()
    assert held_names() == []

    lease = take(kind, max_hold=0.2)
    wait_until(lambda: is_free(kind))
    with pytest.raises(LockLost, match="max_hold"):
        lease.check()


@each_kind
def test_a_cancelled_task_leaves_no_claim_and_the_next_gets_its_turn(store, kind):
    def waiters():
        return sum(lock.waiters for lock in get_backend("default").inspect())

    async def wait():
        async with kind(wait=None) as lease:
            return lease.token

    async def main():
        first = await kind().aacquire()
        cancelled = asyncio.create_task(wait())
        await asyncio.to_thread(wait_until, waiters)
        cancelled.cancel()
        await asyncio.wait([cancelled])
        assert await asyncio.to_thread(waiters) == 0
        following = asyncio.create_task(wait())
        await asyncio.to_thread(wait_until, waiters)
        await first.arelease()
        assert await following > first.token

    asyncio.run(main())
    wait_until(lambda: held_names() == [])


# Semaphore


def test_each_acquisition_takes_a_permit_of_its_own(store):
    semaphore = Semaphore("s", 3, wait=0)
    with Lock("s", wait=0), semaphore as first, semaphore, semaphore:
        assert (first.name, first.tokens) == ("s", {"s": first.token})
        assert semaphore.try_acquire() is None
        with Semaphore("s", 4, wait=0):  # the largest limit bounds them
            assert Semaphore("s", 4).try_acquire() is None
        first.release()
        permit(3, wait=0).release()
    assert held_names() == []


def test_callers_that_do_not_wait_do_not_refuse_each_other(store):
    together = threading.Barrier(3)

    def take_one(_):
        together.wait()
        return permit(3, wait=0)

    with ThreadPoolExecutor(3) as threads:
        for _ in range(5):
            for lease in list(threads.map(take_one, range(3))):
                lease.release()
    assert held_names() == []


def count_holders(folder, times):
    most = 0
    for _ in range(times):
        with Semaphore("s", 3) as lease:
            mine = folder / f"holder-{id(lease)}-{lease.token}"
            mine.touch()
            time.sleep(0.02)  # widens the race that a broken semaphore would lose
            most = max(most, len(list(folder.glob("holder-*"))))
            mine.unlink()
    return most


def test_contenders_never_pass_the_limit(node, tmp_path):
    nodes = [node() for _ in range(3)]
    calls = [each.start(count_holders, tmp_path, 4) for each in nodes for _thread in range(2)]
    assert 0 < max(call.result() for call in calls) <= 3
    assert held_names() == []


def test_waiters_get_permits_in_arrival_order_and_nobody_overtakes(node):
    nodes, leases = [node(), node()], [permit(2), permit(2)]
    turns = []
    for arrival in range(3):
        turns.append(nodes[arrival % 2].start(permit, 2))
        wait_for_waiters("distlock:queue:s", arrival)
        wait_for_waiters("distlock:permit:2:s", 1)
        wait_for_waiters("distlock:permit:1:s", 1)
    for position, turn in enumerate(turns):
        leases.pop(position % len(leases)).release()
        assert Semaphore("s", 2).try_acquire() is None
        leases.append(turn.result())
        assert not any(later.done() for later in turns[position + 1 :])
    for lease in leases:
        lease.release()


def test_a_dead_first_waiter_does_not_block_the_queue(node):
    lease, first = permit(1), node(lease=LEASE)
    first.start(permit, 1)
    wait_for_waiters("distlock:permit:1:s", 1)
    turn = node().start(permit, 1)
    wait_for_waiters("distlock:queue:s", 1)
    first.kill()
    lease.release()
    assert not turn.result().lost


def in_a_transaction(entered, finish):
    with Semaphore("s", 2) as lease, lease.atomic():
        entered.set()
        finish.wait()


@pytest.mark.stores("postgres", "mariadb")
def test_the_holders_transactions_run_side_by_side(node, flag):
    entered, finish = flag(), flag()
    other = node().start(in_a_transaction, entered, finish)
    entered.wait()
    with Semaphore("s", 2, wait=0) as lease, lease.atomic(wait=0):
        finish.set()
    other.result()


# MultiLock


def test_all_of_the_locks_or_none(node):
    rival = node("rival")
    taken = rival.acquire("b")
    for wait in (0, 0.1):
        with pytest.raises(LockBusy, match="rival"):
            take(pair, wait=wait)
        assert (held_names(), state("b").waiters) == (["b"], 0)
    taken.release()

    with Lock("b") as outer:
        with MultiLock(["b", "a", "b"], wait=0) as lease:
            assert lease.tokens == {"a": state("a").token, "b": outer.token}
            assert rival.try_acquire("a") is None
        assert held_names() == ["b"]


def transfer(payer, payee, times):
    for _ in range(times):
        with MultiLock([payer, payee], wait=20) as lease, lease.atomic():
            Counter.write(Counter.read() + 1)


def test_opposite_orders_do_not_deadlock(node):
    orders = [("a", "b"), ("b", "c"), ("c", "a")]
    calls = [node().start(transfer, *order, 5) for order in orders]
    transfer("b", "a", 5)
    for call in calls:
        call.result()
    assert Counter.read() == 20


def test_it_is_lost_if_any_of_its_locks_is(store):
    told = []
    lease = take(pair, lease=LEASE)
    lease.on_lost(told.append)
    assert get_backend("default").revoke("b", state("b").claim_id)
    with pytest.raises(LockLost, match="'b'"):
        write(lease)
    assert (lease.lost, Counter.read()) == (True, 0)
    wait_until(lambda: told)
    lease.release()
    assert (told, holder("a")) == ([lease], None)


@pytest.mark.stores("redis+table")
def test_both_kinds_keep_their_holders_through_a_fallback_switch(store, node):
    a = node(lease=LEASE * 3)
    leases = [a.call(permit, 2), a.call(permit, 2), a.call(take, pair)]
    store.server.kill()
    wait_until(lambda: get_backend("default").mode() == (1, False), 60)
    assert not any(lease.lost for lease in leases)
    assert Semaphore("s", 2).try_acquire() is None
    assert Lock("b").try_acquire() is None
    for lease in leases:
        lease.release()
    with Semaphore("s", 2) as one, pair() as both:
        assert (one.epoch, both.epoch) == (1, 1)


@pytest.mark.parametrize("limit", [0, 101, -1, 2.5, True, None, "three"])
def test_a_bad_limit_is_refused(limit):
    with pytest.raises((TypeError, ValueError), match="limit"):
        Semaphore("s", limit)


@pytest.mark.parametrize(
    ("names", "cause"),
    [([], "empty"), ("ab", "list"), (None, "list"), (map(str, range(10**9)), "more than 100")],
)
def test_bad_names_are_refused(names, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        MultiLock(names)
