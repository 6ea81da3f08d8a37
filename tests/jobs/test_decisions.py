"""The decision to run, skip, requeue or drop a call, as a table of facts and outcomes."""

from datetime import datetime, timedelta, timezone

import pytest

from django_distlock import LockLost
from django_distlock.jobs.decisions import Facts, LockAnswer, NotRun, decide, final_status
from django_distlock.jobs.spec import Controls, JobSpec, Message, Trigger
from django_distlock.locks.acquisition import LockOptions
from django_distlock.models import OwedRun, Run

MINUTE = timedelta(minutes=1)


def given(message=None, retries=0, options=None, origin="", task_id="id", **facts):
    spec = JobSpec.parse("job", LockOptions.parse(0, None, None, "default"), **(options or {}))
    trigger = Trigger(datetime(2030, 1, 1, tzinfo=timezone.utc), task_id, retries, message, origin)
    return Facts(spec, trigger, "web-1", **facts)


def run(status, series="started"):
    return Run(status=status, series=series, claim="its claim", node="web-2", pid=7)


def copy_of(status):
    """The facts of a message whose copy has started."""
    return {"first_run": run(status), "same_attempt": run(status)}


def owed(kind, crashes=0, tries=1, budget=0):
    return {"owed": OwedRun(kind=kind, crashes=crashes, tries=tries, budget=budget)}


def died(times, status="crashed"):
    return {**copy_of(status), "starts": times, "options": {"recover": 2}, **GRANTED}


def answer(lock):
    return {"lock": lock, "lock_error": "the lock's error"}


GRANTED = {"lock": LockAnswer.GRANTED}
BUSY, OWN_TASK = answer(LockAnswer.BUSY), answer(LockAnswer.HELD_BY_OWN_TASK)
DOWN, SWITCHING = answer(LockAnswer.UNAVAILABLE), answer(LockAnswer.PAUSED)
LOST, BAD_VALUE = answer(LockAnswer.LOST), answer(LockAnswer.BAD_VALUE)
TAKEN = {"tick_taken_by": "web-2"}
SALES, STOCK, OTHER_SECRET_KEY = (f"args-{a * 6}-{b * 12}" for a, b in ("a1", "a2", "b2"))

PAUSED, PINNED = {"controls": Controls(paused=True)}, {"controls": Controls(nodes=("db-*",))}
TICKS, SPACED, ATOMIC = {"once_per": 60}, {"min_interval": 60}, {"atomic": True}
SCHEDULED = {"schedule": 60}
SKIPS_TICKS = SCHEDULED | {"on_busy": "skip", "recover": 2}
RAISE, REQUEUE = {"on_busy": "raise"}, {"on_busy": "requeue"}
NEW, ACKS_LATE, REQUEUED = Message(), Message(reruns_after_crash=True), Message(was_requeued=True)
BROADCAST = Message(is_broadcast=True)

# The name of the case: the facts, the outcome with its flags, and a part of the reason.
TABLE = {
    "nothing known": (given(), "run", ""),
    "granted": (given(NEW, **GRANTED), "run", ""),
    # A broadcast
    "another worker runs it": (given(BROADCAST, **copy_of("running"), **OWN_TASK), "drop", "web-2"),
    "the right node ran it": (given(BROADCAST, **copy_of("succeeded"), **PINNED), "drop", "web-2"),
    "a broadcast retry meets its first run": (
        given(BROADCAST, retries=1, first_run=run("running"), **OWN_TASK),
        "requeue never_expires",
        "",
    ),
    "a broadcast whose start was withdrawn": (
        given(
            Message(is_broadcast=True, unused_claims=("its claim",)), **copy_of("running"), **BUSY
        ),
        "requeue",
        "",
    ),
    # Controls
    "paused": (given(NEW, **PAUSED), "skip", "paused"),
    "paused while waiting": (given(**PAUSED, **GRANTED), "skip", "paused"),
    "another node's job": (given(options={"nodes": "db-*"}), "skip", "only on db-*"),
    "a pin overrides nodes": (
        given(options={"nodes": "db-*"}, controls=Controls(nodes=("WEB-*",))),
        "run",
        "",
    ),
    "a message on the wrong node": (given(NEW, **PINNED), "requeue wrong_node", "this is web-1"),
    "a copy on the wrong node": (
        given(NEW, **PINNED, **copy_of("succeeded")),
        "requeue wrong_node never_expires",
        "only on",
    ),
    "a copy of an unfinished run on the wrong node takes no lock": (
        given(NEW, **PINNED, **copy_of("running")),
        "requeue wrong_node never_expires",
        "only on",
    ),
    "no right node found": (
        given(Message(may_try_another_node=False), **PINNED),
        "skip",
        "only on",
    ),
    "paused, and a copy": (given(NEW, **PAUSED, **copy_of("succeeded")), "drop", "web-2 (pid 7)"),
    "paused, and a copy may have crashed": (given(NEW, **PAUSED, **copy_of("running")), "run", ""),
    "paused, and a copy has crashed": (
        given(ACKS_LATE, **PAUSED, **GRANTED, **copy_of("crashed")),
        "skip",
        "paused",
    ),
    # once_per and min_interval
    "five minutes ahead": (given(trigger_age=-5 * MINUTE), "run", ""),
    "six minutes ahead": (given(trigger_age=-6 * MINUTE), "skip warns", "ahead of"),
    "as old as the retention": (given(trigger_age=MINUTE, retention=MINUTE), "run", ""),
    "older": (given(trigger_age=2 * MINUTE, retention=MINUTE), "skip warns", "retention"),
    "a used tick": (given(options=RAISE, tick_taken_by="web-2"), "skip", "taken by web-2"),
    "too soon": (given(options=SPACED, last_start_age=MINUTE / 2), "skip", "min_interval"),
    "just late enough": (given(options=SPACED, last_start_age=MINUTE), "run", ""),
    # A busy lock
    "busy": (given(NEW, **BUSY), "skip", "lock's error"),
    "busy, raise": (given(NEW, options=RAISE, **BUSY), "skip raises", "lock's error"),
    "busy, requeue": (given(NEW, options=REQUEUE, **BUSY), "requeue", "lock's error"),
    "busy, nothing to requeue": (given(options=REQUEUE, **BUSY), "skip raises", "delay()"),
    "busy with its own task": (given(NEW, **OWN_TASK), "requeue never_expires", "error"),
    "busy with its own eager task": (given(**OWN_TASK), "skip", "error"),
    "a busy retry": (given(NEW, 1, RAISE, first_run=run("retried"), **BUSY), "requeue", "error"),
    "a busy retry that never started": (given(NEW, 1, **BUSY), "skip", "error"),
    "busy, no ledger": (given(NEW, has_ledger=False, **BUSY), "skip", "error"),
    "a busy retry, no ledger": (given(NEW, 1, has_ledger=False, **BUSY), "requeue", "error"),
    "busy again, no ledger": (given(REQUEUED, has_ledger=False, **BUSY), "requeue", "error"),
    "raise makes no guess": (given(NEW, 1, RAISE, has_ledger=False, **BUSY), "skip raises", ""),
    "a late tick": (given(REQUEUED, options=TICKS, has_fallback=True, **BUSY), "requeue", ""),
    "a late tick, no fallback": (given(REQUEUED, options=TICKS, **BUSY), "skip", ""),
    "a tick on time": (given(NEW, options=TICKS, has_fallback=True, **BUSY), "skip", ""),
    # Different jobs that a default has merged
    "a copy's tick": (given(origin=SALES, rival_origin=SALES, **TAKEN), "skip", "taken"),
    "another line's tick": (
        given(origin=SALES, rival_origin=STOCK, **TAKEN),
        "skip warns",
        "--name",
    ),
    "another line's lock": (
        given(origin=SALES, rival_origin=STOCK, **BUSY),
        "skip warns",
        "--name",
    ),
    "another schema's start": (
        given(
            options=SPACED, origin="schema a", rival_origin="schema b", last_start_age=MINUTE / 2
        ),
        "skip warns",
        "for schema b, and this one is for schema a",
    ),
    "a released node's tick": (given(origin=SALES, **TAKEN), "skip", "taken"),
    "another SECRET_KEY": (given(origin=SALES, rival_origin=OTHER_SECRET_KEY, **TAKEN), "skip", ""),
    "a requeue drops nothing": (
        given(NEW, options=REQUEUE, origin="schema a", rival_origin="schema b", **BUSY),
        "requeue",
        "",
    ),
    # Outages
    "a value that cannot be stored": (given(NEW, options=TICKS, **BAD_VALUE), "skip raises", ""),
    "down": (given(NEW, **DOWN), "skip raises", "error"),
    "down, a tick": (given(NEW, options=TICKS, **DOWN), "requeue warns", "error"),
    "down, a direct call's tick": (given(options=TICKS, **DOWN), "skip raises", "error"),
    "down, atomic": (given(NEW, options=ATOMIC, **DOWN), "skip raises", "error"),
    "down, exactly once": (given(ACKS_LATE, options=ATOMIC, **DOWN), "requeue warns", "error"),
    "a fallback's pause": (given(NEW, **SWITCHING), "requeue never_expires", "error"),
    "lost before the body": (given(NEW, **LOST), "requeue", "error"),
    "lost before a direct call's body": (given(**LOST), "skip raises", "error"),
    # Copies of a message
    "a copy succeeded": (given(ACKS_LATE, **GRANTED, **copy_of("succeeded")), "drop", "web-2"),
    "a copy failed": (given(ACKS_LATE, **GRANTED, **copy_of("failed")), "drop", "web-2"),
    "a copy crashed": (given(NEW, **GRANTED, **copy_of("crashed")), "drop", "web-2"),
    "a redelivery": (given(ACKS_LATE, **GRANTED, **copy_of("crashed")), "run", ""),
    "an unmarked crash": (given(ACKS_LATE, **GRANTED, **copy_of("running")), "run", ""),
    "a copy is running": (
        given(ACKS_LATE, **BUSY, **copy_of("running")),
        "requeue never_expires",
        "not ended on web-2",
    ),
    "a copy was skipped": (given(NEW, same_attempt=run("skipped", None), **BUSY), "drop", "web-2"),
    "a copy was requeued before its body": (given(NEW, **GRANTED, **copy_of("skipped")), "run", ""),
    "a copy's start was not real": (
        given(Message(unused_claims=("its claim",)), **GRANTED, **copy_of("crashed")),
        "run",
        "",
    ),
    "an owed call whose worker stopped before the body": (
        given(NEW, same_attempt=run("crashed", None), **owed("recovery", budget=2), **GRANTED),
        "run",
        "",
    ),
    "a slow copy has committed": (
        given(ACKS_LATE, committed_run=run("succeeded"), **GRANTED, **copy_of("crashed")),
        "drop",
        "web-2",
    ),
    # Owed calls
    "a busy tick": (given(NEW, options=SCHEDULED, **owed("tick"), **BUSY), "postpone", "error"),
    "a busy tick that asks to be skipped": (
        given(NEW, options=SCHEDULED | {"on_busy": "skip"}, **owed("tick"), **BUSY),
        "skip",
        "error",
    ),
    "a busy message that no schedule sent": (given(NEW, options=SCHEDULED, **BUSY), "skip", ""),
    "a tick in an outage": (given(NEW, **owed("tick"), **DOWN), "postpone warns", "error"),
    "a tick whose start may be stored": (given(NEW, **owed("tick"), **LOST), "requeue", "error"),
    "a tick on the wrong node": (given(NEW, **owed("tick"), **PINNED), "requeue wrong_node", ""),
    "a paused tick": (given(NEW, **owed("tick"), **PAUSED), "skip", "paused"),
    "a paused request": (given(NEW, **owed("by hand"), **PAUSED), "postpone", "paused"),
    "by hand, on a used tick": (given(task_id="by-hand-1", **TAKEN), "run", ""),
    # recover
    "a confirmed crash": (given(NEW, **owed("recovery", 1), **died(1)), "run", ""),
    "an unconfirmed crash": (given(NEW, **owed("recovery", 1), **died(2)), "drop", "web-2"),
    "a rollback": (given(NEW, **owed("recovery", 1), **died(1, "lost")), "run", ""),
    "a failure": (given(NEW, **owed("recovery", 1), **died(1, "failed")), "drop", "web-2"),
    "a redelivery within the budget": (given(ACKS_LATE, **died(2)), "run", ""),
    "a redelivery past the budget": (given(ACKS_LATE, **died(3)), "drop warns", "recover=2"),
    "a budget that a deploy has lowered": (
        given(NEW, **owed("recovery", 3, budget=5), **died(3)),
        "run",
        "",
    ),
    "a redelivery of a paused job": (
        given(ACKS_LATE, **owed("recovery", tries=0), **died(1), **PAUSED),
        "requeue",
        "paused",
    ),
    "a crashed tick is not skipped for a busy lock": (
        given(ACKS_LATE, **owed("tick", budget=2), **died(1) | BUSY | {"options": SKIPS_TICKS}),
        "postpone",
        "error",
    ),
    "a redelivered tick that no sweep will recover": (
        given(ACKS_LATE, **owed("tick"), **died(1) | BUSY | {"options": SCHEDULED}),
        "requeue",
        "error",
    ),
    "a recovery that finds no node": (
        given(Message(may_try_another_node=False), **owed("recovery", 1), **died(1), **PINNED),
        "skip warns",
        "only on",
    ),
    "a later tick": (
        given(NEW, later_tick_started=True, **owed("recovery", 1), **died(1)),
        "skip warns",
        "later tick",
    ),
}


@pytest.mark.parametrize(("facts", "expected", "reason"), TABLE.values(), ids=TABLE)
def test_decide(facts, expected, reason):
    decision = decide(facts)
    flags = [name for name, value in decision._asdict().items() if value is True]
    assert " ".join([decision.outcome.name.lower(), *flags]) == expected
    assert reason in decision.reason


@pytest.mark.parametrize(
    ("error", "flags", "expected"),
    [
        (None, "began", "succeeded"),
        (KeyError(), "began", "failed"),
        (KeyError(), "began atomic committed", "succeeded"),
        (SystemExit(0), "began", "succeeded"),
        (SystemExit(1), "began", "failed"),
        (SystemExit(0), "", "failed"),
        (SystemExit(0), "began lost", "failed"),
        (SystemExit(0), "began atomic", "failed"),
        (SystemExit(1), "began atomic committed", "succeeded"),
        (LockLost(), "began lost", "lost"),
        (LockLost("another lock"), "began", "failed"),
        (NotRun(decide(given(**PAUSED))), "", "skipped"),
    ],
    ids=repr,
)
def test_final_status(error, flags, expected):
    facts = given(options={"atomic": "atomic" in flags})
    known = {name: name in flags for name in ("began", "committed", "lost")}
    assert final_status(facts, error, **known) == expected
