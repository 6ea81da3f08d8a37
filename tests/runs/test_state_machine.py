"""The real steps keep their promises, however their statements interleave."""

import re
from collections import Counter

import pytest
from django.db import connection

from django_distlock.runs import record

from .machine import Broken, explore

pytestmark = pytest.mark.stores("sqlite")

# The first few, and one that wakes between the two halves of an end, which few histories do.
# In 360, a run reaches a checkpoint after it was taken for dead.
SEEDS = [*range(80), 360, 1645]
RETRY_SEEDS = range(40)


@pytest.fixture(autouse=True)
def _quick_commits(store, caplog):
    caplog.set_level("CRITICAL", "django_distlock")
    connection.cursor().execute("PRAGMA journal_mode = MEMORY").execute("PRAGMA synchronous = OFF")


def test_no_history_breaks_a_promise(store):
    met = sum(map(explore, SEEDS), Counter())
    assert {"recovered", "crashed", "lost", "retried", "succeeded", "failed"} <= set(met)
    assert met["handed over"] > 5


def test_no_history_with_retries_breaks_a_promise(store):
    met = sum((explore(seed, retries=1 + seed % 2) for seed in RETRY_SEEDS), Counter())
    assert {"raised again", "retried and recovered", "succeeded", "failed"} <= set(met)


def test_it_fails_if_an_end_does_not_check_its_number(store, monkeypatch):
    without, count = re.subn(r"AND \S+\.number = %\(number\)s", "", record._MAY_END)
    assert count == 1
    monkeypatch.setattr(record, "_MAY_END", without)
    with pytest.raises(Broken, match=r"a replaced run ended its call|two outcomes|two commits"):
        list(map(explore, SEEDS))
