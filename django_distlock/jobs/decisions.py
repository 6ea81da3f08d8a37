"""Whether a call of a job may run, and how it ended. Nothing here does any I/O."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple

from django_distlock.db import orm
from django_distlock.errors import LockLost
from django_distlock.jobs import origins
from django_distlock.jobs.spec import Controls, JobSpec, Trigger, matches_node
from django_distlock.utils.text import local_time

if TYPE_CHECKING:  # the decorator imports this module before Django has loaded the models
    from django_distlock.models import OwedRun, Run

_MAX_CLOCK_LEAD = timedelta(minutes=5)


class Outcome(Enum):
    RUN = auto()  # go on to the next step
    SKIP = auto()  # record that the call did not run
    REQUEUE = auto()  # send the message again, to run later
    POSTPONE = auto()  # leave the call owed, so that the sweep starts it again
    DROP = auto()  # the message is a duplicate, and must not touch the original's result


class Decision(NamedTuple):
    outcome: Outcome
    reason: str = ""
    raises: bool = False  # SKIP: the caller gets the lock's error instead of None
    wrong_node: bool = False  # REQUEUE: another node may be able to run it at once
    # REQUEUE: remove the message's `expires`. It may be a duplicate, or only we have delayed it.
    never_expires: bool = False
    warns: bool = False  # it is not routine: an outage, or a skip that drops work


class Skipped(NamedTuple):
    """What a skipped call returns in place of the body's result."""

    reason: str
    warns: bool = False


class NotRun(Exception):
    """Ends a call before its body, because of `decision`."""

    def __init__(self, decision: Decision, unused_claim: str = "") -> None:
        super().__init__(decision.reason)
        self.decision = decision
        self.unused_claim = unused_claim  # for the requeued message's `unused_claims`


class LockAnswer(Enum):
    NOT_ASKED = auto()
    GRANTED = auto()
    BUSY = auto()
    HELD_BY_OWN_TASK = auto()  # busy, and the holder has this call's task id
    PAUSED = auto()  # an alias with a FALLBACK grants nothing for the moment
    UNAVAILABLE = auto()  # the backend is down, or the ledger is and the job needs it
    BAD_VALUE = auto()  # the database refuses a value of this call's, so waiting cannot help
    LOST = auto()  # granted, but lost or impossible to confirm just before the body


@dataclass(slots=True)
class Facts:
    """What a call has found out so far. With the defaults, `decide` says RUN."""

    spec: JobSpec
    trigger: Trigger
    node: str
    has_ledger: bool = True  # False with audit=False, and once the ledger has failed
    controls: Controls = field(default_factory=Controls)

    # Earlier runs with the same task id. An attempt is a job, key, task id and retry count.
    first_run: "Run | None" = None  # the first of this job and key to start
    same_attempt: "Run | None" = None  # the latest that a copy of this message recorded
    committed_run: "Run | None" = None  # one whose atomic writes are committed
    starts: int = 0  # how many runs of this attempt have started
    owed: "OwedRun | None" = None  # this attempt's row
    later_tick_started: bool = False

    # once_per and min_interval. Ages are measured on the ledger's clock.
    trigger_age: timedelta = timedelta()
    retention: timedelta = timedelta.max
    tick: datetime | None = None
    tick_taken_by: str = ""
    last_start: datetime | None = None
    last_start_age: timedelta = timedelta.max

    lock: LockAnswer = LockAnswer.NOT_ASKED
    lock_error: str = ""
    has_fallback: bool = False

    rival_origin: str = ""  # of the call that has the lock, the tick or the last start

    @property
    def needs_ledger(self) -> bool:
        """Whether the call must not run while the ledger is down."""
        spec, message = self.spec, self.trigger.message
        # Only the ledger can tell a redelivered message that its writes are already committed.
        exactly_once = spec.atomic and spec.audit and message and message.reruns_after_crash
        is_awaited = spec.audit and message and message.is_sent_once
        return bool(spec.needs_ledger or exactly_once or is_awaited or self.may_be_owed)

    @property
    def may_be_owed(self) -> bool:
        """Whether the call may have an `OwedRun` row."""
        spec, trigger = self.spec, self.trigger
        is_started_by_us = spec.recover or spec.is_scheduled or trigger.is_by_hand
        return bool(trigger.message and spec.audit and is_started_by_us)

    @property
    def sweep_will_try_again(self) -> bool:
        """Whether a sweep has started this call, and will again if it does not run now."""
        message = self.trigger.message
        # Without `recover`, the sweep is done once a run has started. The queue may not be.
        is_redelivery = message and message.reruns_after_crash and self.starts and not self.budget
        return bool(self.owed and self.owed.tries and not is_redelivery)

    @property
    def is_recovery(self) -> bool:
        """Whether it stands in for a run that had `recover`, whoever has sent it again."""
        return bool(self.owed and self.budget and self.starts)

    @property
    def is_scheduled_tick(self) -> bool:
        """Whether it is a tick that has yet to start, and so may be skipped."""
        return bool(self.owed and self.owed.kind == "tick" and not self.starts)

    @property
    def budget(self) -> int:
        """The `recover` that its last run had. The sweep goes by that too, even after a deploy."""
        return (self.owed and self.owed.budget) or self.spec.recover


_RUN = Decision(Outcome.RUN)


def decide(facts: Facts) -> Decision:
    """Say whether a call goes on. `JobRun` asks again each time that it learns something."""
    decision = _decide(facts)
    # A call that has stored a start must be requeued, since only its message can list that claim.
    can_postpone = facts.has_ledger and facts.lock is not LockAnswer.LOST
    if decision.outcome is Outcome.REQUEUE and can_postpone and (run := _run_of_broadcast(facts)):
        return _drop(run)
    if decision.outcome is Outcome.REQUEUE and facts.sweep_will_try_again and can_postpone:
        return decision if decision.wrong_node else decision._replace(outcome=Outcome.POSTPONE)
    if decision.outcome is Outcome.SKIP and facts.is_recovery:
        return decision._replace(warns=True)  # whatever the cause, it drops a recovery
    return decision


def _decide(facts: Facts) -> Decision:
    message = facts.trigger.message
    if facts.committed_run:
        return _drop(facts.committed_run)
    if facts.lock is LockAnswer.LOST:
        outcome = Outcome.REQUEUE if message else Outcome.SKIP
        return Decision(outcome, facts.lock_error, raises=not message)
    if facts.lock not in (LockAnswer.NOT_ASKED, LockAnswer.GRANTED):
        return check_duplicate(facts) or _check_lock_error(facts)

    refusal = _check_controls(facts) or _check_timing(facts)
    if refusal and refusal.wrong_node:
        return refusal
    if facts.lock is LockAnswer.NOT_ASKED:
        # Only the lock's holder can tell whether an unfinished attempt has crashed.
        unfinished = facts.same_attempt and facts.same_attempt.status == "running"
        if unfinished or not refusal:
            return _RUN
    # A duplicate is dropped rather than skipped, or its None would replace the original's result.
    excludes_others = not (refusal or facts.spec.limit)  # a copy may hold another permit
    return check_duplicate(facts, holds_lock=excludes_others) or refusal or _RUN


def check_duplicate(facts: Facts, *, holds_lock: bool = False) -> Decision | None:
    """Drop or requeue a message if a copy of it came first. None means that it is free to go on."""
    message, earlier = facts.trigger.message, facts.same_attempt
    if not (message and earlier):
        return None
    # A copy that recorded a start, but was requeued before its body, does not count.
    had_started = earlier.series is not None
    if (earlier.status == "skipped" and had_started) or earlier.claim in message.unused_claims:
        return None
    if earlier.status == "crashed" and not had_started and facts.owed:
        return None  # its worker stopped just before the body, and the call is still owed
    lives_on = facts.spec.recover and earlier.status == "lost" and earlier.running_under is not None
    if lives_on or (earlier.status == "running" and not holds_lock):
        reason = f"This attempt has not ended on {earlier.node} (pid {earlier.pid})."
        return Decision(Outcome.REQUEUE, reason, never_expires=True)
    # If we hold the lock, a run that still looks unfinished has crashed.
    crashed = earlier.status in ("running", "crashed")
    if crashed and 0 < facts.budget < facts.starts:
        return Decision(Outcome.DROP, f"It has used up recover={facts.budget}.", warns=True)
    if crashed and message.reruns_after_crash:
        return None
    found_dead = facts.owed and 0 < facts.starts <= facts.owed.crashes
    if found_dead and (crashed or earlier.status == "lost"):
        return None
    return _drop(earlier)


def _run_of_broadcast(facts: Facts) -> "Run | None":
    """The run that another worker has made of this broadcast, so that this copy need not wait."""
    message, run = facts.trigger.message, facts.same_attempt
    if not (message and message.is_broadcast and run) or run.claim in message.unused_claims:
        return None
    return None if run.status in ("crashed", "lost", "skipped") else run


def _drop(original: "Run") -> Decision:
    where = f"{original.node} (pid {original.pid})"
    return Decision(Outcome.DROP, f"It is a copy of a message that {where} has handled.")


def _check_controls(facts: Facts) -> Decision | None:
    if facts.controls.paused:
        waits = facts.is_recovery or (facts.sweep_will_try_again and not facts.is_scheduled_tick)
        return Decision(Outcome.REQUEUE if waits else Outcome.SKIP, "The job is paused.")
    nodes, message = facts.controls.nodes or facts.spec.nodes, facts.trigger.message
    if matches_node(facts.node, nodes):
        return None
    reason = f"It runs only on {', '.join(nodes)}, and this is {facts.node}."
    if message and message.may_try_another_node:
        is_copy = facts.same_attempt is not None
        return Decision(Outcome.REQUEUE, reason, wrong_node=True, never_expires=is_copy)
    return Decision(Outcome.SKIP, reason)


def _check_timing(facts: Facts) -> Decision | None:
    """Apply `once_per` and `min_interval`."""
    interval = facts.spec.min_interval
    if facts.trigger_age < -_MAX_CLOCK_LEAD:
        reason = f"{_fired(facts)}, more than five minutes ahead of the ledger's clock."
        return Decision(Outcome.SKIP, reason, warns=True)
    if facts.trigger_age > facts.retention:
        reason = f"{_fired(facts)}, longer ago than the ledger's retention."
        return Decision(Outcome.SKIP, reason, warns=True)
    if facts.later_tick_started:
        reason = "It is not recovered, since a later tick has started."
        return Decision(Outcome.SKIP, reason, warns=True)
    if facts.trigger.is_by_hand:
        return None
    if facts.tick_taken_by:
        reason = f"The tick {_time(facts.tick)} was taken by {facts.tick_taken_by}."
        return _skip_for_rival(facts, reason)
    if interval and facts.last_start_age < interval:
        reason = (
            f"It last started at {_time(facts.last_start)}, "
            f"less than min_interval ({interval}) ago."
        )
        return _skip_for_rival(facts, reason)
    return None


def _skip_for_rival(facts: Facts, reason: str, *, raises: bool = False) -> Decision:
    """Skip because of another call. That is routine only if it is a copy of this one."""
    clash = origins.clash(facts.trigger.origin, facts.rival_origin)
    return Decision(Outcome.SKIP, f"{reason} {clash}".rstrip(), raises=raises, warns=bool(clash))


def _fired(facts: Facts) -> str:
    return f"It fired at {local_time(facts.trigger.fired_at)}"


def _time(stored: datetime | None) -> str:
    return local_time(orm.loaded(stored)) if stored else ""


def _check_lock_error(facts: Facts) -> Decision:
    reason, on_busy = facts.lock_error, facts.spec.on_busy
    if _should_requeue(facts):
        never_expires = facts.lock in (LockAnswer.PAUSED, LockAnswer.HELD_BY_OWN_TASK)
        is_outage = facts.lock is LockAnswer.UNAVAILABLE
        return Decision(Outcome.REQUEUE, reason, never_expires=never_expires, warns=is_outage)
    if facts.lock not in (LockAnswer.BUSY, LockAnswer.HELD_BY_OWN_TASK):
        return Decision(Outcome.SKIP, reason, raises=True)
    if on_busy == "requeue":
        reason += (
            " on_busy='requeue' needs a message to send again, and only a Celery worker has one."
            " Send the task with delay(), or catch LockBusy, or give the job a longer wait=."
        )
    return _skip_for_rival(facts, reason, raises=on_busy in ("raise", "requeue"))


def _should_requeue(facts: Facts) -> bool:
    spec, message = facts.spec, facts.trigger.message
    if not message or facts.lock is LockAnswer.BAD_VALUE:
        return False
    if spec.on_busy == "requeue" or message.is_sent_once:
        return True
    if facts.lock in (LockAnswer.PAUSED, LockAnswer.HELD_BY_OWN_TASK):
        return True
    if facts.lock is LockAnswer.UNAVAILABLE and facts.needs_ledger:
        return True
    if facts.sweep_will_try_again:
        skips = facts.is_scheduled_tick and spec.skips_busy_ticks
        return not (skips and facts.lock is LockAnswer.BUSY)
    # The ticks that a fallback's pause requeued come back together, and must take turns.
    if spec.once_per and message.was_requeued and facts.has_fallback:
        return True
    # A task that has started must be able to finish. Without the ledger, guess whether it has.
    if facts.has_ledger or spec.on_busy == "raise":
        return facts.first_run is not None
    return facts.trigger.retries > 0 or message.was_requeued


def final_status(
    facts: Facts, error: BaseException | None, *, began: bool, committed: bool, lost: bool
) -> str:
    """The `Run.status` of a call that recorded a start. "succeeded" means that its work stands.

    Args:
        began: Whether the body was called.
        committed: Whether the transaction of an `atomic` job is known to have committed.
        lost: Whether the lease is lost.
    """
    if error is None or committed:
        return "succeeded"
    if isinstance(error, NotRun):
        return "skipped"
    if status := facts.trigger.status_after(error):
        return status
    exited_cleanly = isinstance(error, SystemExit) and not error.code
    if exited_cleanly and began and not (lost or facts.spec.atomic):
        return "succeeded"
    return "lost" if lost and isinstance(error, LockLost) else "failed"
