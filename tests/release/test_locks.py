"""Old and new processes on one lock. Each test takes both directions, since a start is slow."""

from itertools import permutations

import pytest

from tests.support.stores import FALLBACK_STORES
from tests.support.waiting import TIMEOUT, wait_until

from .program import acquire, begin_with_row_lock, check, commit, release, report, run_job

NAME = "Stock: é/1 "
ONE_TICK = "36500d"  # from 1970 to 2069


def locks_seen_by(node):
    return [(lock["name"], lock["node"], lock["waiters"]) for lock in node.call(report, "list")]


@pytest.mark.with_fallback_too
def test_they_exclude_each_other_and_hand_over_with_rising_tokens(old, node):
    tokens = []
    for holder, other in permutations([old(), node("new")]):
        tokens.append(holder.call(acquire, NAME))
        assert other.call(acquire, NAME) is None
        assert not other.call(run_job, NAME.strip(), key=NAME)
        assert locks_seen_by(other) == [(NAME, holder.name, 0)]

        turn = other.start_on_main_thread(acquire, NAME, wait=TIMEOUT)
        wait_until(lambda holder=holder: locks_seen_by(holder) == [(NAME, holder.name, 1)])
        assert not turn.done()
        holder.call(release, NAME)
        tokens.append(turn.result(TIMEOUT))
        assert holder.call(acquire, NAME) is None
        other.call(release, NAME)

    assert tokens == sorted(set(tokens))


@pytest.mark.with_fallback_too
def test_they_share_ticks_and_intervals(old, node):
    for first, second in permutations([old(), node("new")]):
        for rule in ({"once_per": ONE_TICK}, {"once_per": "0 0 29 2 *"}, {"min_interval": "1h"}):
            job = f"{first.name} {next(iter(rule.values()))}"
            assert first.call(run_job, job, **rule)
            assert not second.call(run_job, job, **rule)


@pytest.mark.stores("postgres", "pgbouncer", "mariadb")
def test_they_exclude_each_other_on_a_transaction_lock(old, node):
    for holder, other in permutations([old(), node("new")]):
        assert holder.call(begin_with_row_lock, NAME)
        assert not other.call(begin_with_row_lock, NAME)
        holder.call(commit)


@pytest.mark.stores(*FALLBACK_STORES)
@pytest.mark.parametrize("switcher", ["old", "new"])
def test_one_follows_the_other_to_the_fallback(store, project, old, node, switcher):
    project.configure(DISTLOCK=store.locks(LEASE=4))
    nodes = [old(), node("new", lease=4)]
    first, second = nodes if switcher == "old" else nodes[::-1]
    on_primary = second.call(acquire, NAME)
    second.call(release, NAME)
    store.server.kill()

    on_table = first.call(acquire, NAME, wait=TIMEOUT)
    assert second.call(acquire, NAME) is None
    first.call(check, NAME)
    first.call(release, NAME)
    next_on_table = second.call(acquire, NAME)
    assert [epoch for epoch, _ in (on_primary, on_table, next_on_table)] == [0, 1, 1]
    assert next_on_table > on_table
