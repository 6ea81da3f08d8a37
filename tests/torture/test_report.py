"""The excuses that a run may use, how runs share a machine, and their table."""

from collections import Counter
from pathlib import Path

import pytest

from .lanes import share
from .limits import LIMITS
from .report import table
from .test_checker import assert_verdict


@pytest.mark.parametrize("limit", LIMITS)
def test_the_docs_state_each_limit(limit):
    page, words = LIMITS[limit]
    assert words in " ".join((Path(__file__).parents[2] / "docs" / page).read_text().split())


def test_any_other_excuse_is_a_violation():
    verdict = assert_verdict([], {}, [], None)
    verdict.count_fate("scheduled ticks", "mislaid")
    assert verdict.violations == ["a tick was excused by no stated limit: scheduled ticks mislaid"]


def test_lanes_get_equal_shares_and_each_setup_gets_all_its_faults():
    assert share("abc", 10, 2) == [[("a", 10), ("b", 5)], [("b", 5), ("c", 10)]]
    assert share("a", 2, 3) == [[], [("a", 1)], [("a", 1)]]


def test_the_table_adds_up():
    lost = Counter({"faults": 900, "cron ticks with no copy left": 2, "violations": 1})
    head, _, first, _, total = table({"a": lost, "b": Counter(faults=200)}).splitlines()
    row = dict(zip(head[2:-2].split(" | "), total[2:-2].split(" | "), strict=True))
    assert first.startswith("| `a` | 900 |")
    assert (row["Faults"], row["Ticks lost to a stated limit"]) == ("1,100", "2")
    assert (row["Set-up"], row["Sales"], row["Violations"]) == ("All", "0", "1")
