"""Histories that break a promise, written out."""

from collections import defaultdict
from datetime import datetime, timezone
from types import SimpleNamespace as Fact

import pytest

from .checker import MOST_SESSIONS, Verdict

SHOW = "matinee"


def sent(second):
    tick = datetime.fromtimestamp(second, timezone.utc).isoformat()
    return "sent", {"at": second, "tick": tick, "task": f"task-{second}"}


def lease(name, start, end, token):
    grant = {"at": start, "asked": start, "lease": name, "lock": SHOW, "order": [0, token]}
    return [("granted", grant), ("valid", {"lease": name, "until": end})]


def fault(at, target, loses_data=False):
    facts = {"began": at, "at": at + 0.1, "kind": "kill", "target": target}
    return "fault", facts | {"loses_data": loses_data}


def started(task, claim="recorded"):
    return "started", {"job": "j", "tick": "1", "task": task, "claim": claim, "logged_gap": False}


def sales(*leases):
    seats = {f"sale {SHOW} {name} {seat}": seat for seat, name in enumerate(leases, 1)}
    return seats | {SHOW: len(leases)}


A, B, FLUSH = lease("a", 1, 2, 1), lease("b", 3, 4, 2), fault(2, "locks", loses_data=True)
TICK_1 = {"tick task-1 write": 0}


@pytest.mark.parametrize(
    ("events", "rows", "found"),
    [
        ([*A, *B], sales("a", "b"), None),
        ([*lease("a", 1, 3.5, 1), *B], {}, "two holders"),
        ([*lease("a", 1, 3.5, 1), *B, FLUSH], {}, None),
        ([*lease("a", 1, 99, 1), *lease("b", 3, 99, 2), FLUSH], {}, "two holders"),
        ([*A, *lease("b", 3, 4, 1)], {}, "a token did not rise"),
        ([*A, *B], sales("b", "a"), "a stale holder wrote after its successor"),
        ([*A, *B], sales("a", "b") | {SHOW: 1}, "a seat was sold twice or lost"),
        ([("busy", {"lock": SHOW, "at": at}) for at in range(20)], {}, "a lock was busy"),
        ([started("one"), started("another")], {}, "a tick started twice"),
        ([started("one", claim="unknown")], {}, "a run or skip left no record"),
        ([sent(1)], {}, "a tick was sent but never ran"),
        ([sent(1)], TICK_1 | {"tick task-1 again": 0}, "a tick's write landed twice"),
        ([sent(3), fault(1, "database")], {"tick task-3 write": 0}, None),
        ([sent(30), fault(1, "database")], {"tick task-30 write": 0}, "a tick was missed"),
        ([("sessions", {"count": MOST_SESSIONS})], {}, None),
        ([("sessions", {"count": n}) for n in (9, MOST_SESSIONS + 1, 9)], {}, "too many sessions"),
    ],
)
def test_the_verdict(events, rows, found):
    history = defaultdict(list)
    for kind, facts in [sent(0), *events]:
        history[kind].append(Fact(**facts))
    runs = [Fact(pid=1, task_id="task-1", status="failed", claim="recorded")]
    violations = Verdict(history, rows | {"tick task-0 write": 0}, runs).violations
    assert {line[: len(found or "")] for line in violations} == ({found} if found else set())
