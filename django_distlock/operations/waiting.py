"""The calls that wait for a scheduler, a beat or a cron line, and cancelling them."""

from collections.abc import Iterable, Iterator
from enum import Enum, auto

from django.db.models import QuerySet

from django_distlock.models import Call, Event, Job, Kind
from django_distlock.operations.actions import new_event, store_event
from django_distlock.operations.findings import Finding
from django_distlock.operations.reading import read
from django_distlock.runs import calls, ledger

WAITING = Call.objects.filter(state=Call.State.WAITING, due_at__gte=0).defer("payload", "arguments")


class Wait(Enum):
    PAUSED = auto()
    OBSTACLE = auto()  # the job's, from `Declaration.obstacle`
    RETRY = auto()  # until `due_at`
    PUT_OFF = auto()  # for its `reason`
    SENT = auto()  # or started, and no run has begun
    CRON_LINE = auto()  # for another host's copy
    ITS_TURN = auto()


def why_it_waits(call: Call, job: Job, obstacle: Finding | None) -> Wait:
    if job.paused:
        return Wait.PAUSED
    if call.kind == Kind.CRON_LINE:
        return Wait.CRON_LINE
    if call.sends and not call.reason:
        return Wait.SENT
    if obstacle:
        return Wait.OBSTACLE
    if call.awaits_retry and not call.tries and not call.reason:
        return Wait.RETRY
    return Wait.PUT_OFF if call.reason else Wait.ITS_TURN


def next_try(call: Call) -> int | None:
    """When a sweep next starts it. None if it is left to its queue until it expires."""
    return None if call.due_at == call.expires_at else call.due_at


def tally(chosen: QuerySet[Call]) -> int:
    return ledger.query(lambda using: chosen.using(using).count())


def each_of(chosen: QuerySet[Call]) -> Iterator[Call]:
    """These calls, read a few at a time."""
    last = ""
    while batch := read(chosen.filter(pk__gt=last).order_by("pk")[:500]):
        yield from batch
        last = batch[-1].pk


def cancel(job: Job, chosen: Iterable[Call], *, actor: str, reason: str = "") -> int:
    """Cancel those of the calls that still wait, and return their number."""
    event, why = new_event(Event.Kind.CANCELLED, job.name, actor, reason), f"Cancelled by {actor}."
    count = 0
    try:
        for each in chosen:
            if _cancel(each.pk, why):
                count, event.call_id = count + 1, each.pk
    finally:
        if count:
            event.detail = f"{count:,} waiting calls" if count > 1 else "a waiting call"
            store_event(event)
    return count


def _cancel(call_id: str, why: str) -> bool:
    while (call := calls.find(call_id)) and call.state == Call.State.WAITING:
        # Someone may wait for a stored message's result, so a sweep must fail its task.
        if calls.give_up(call, why) if calls.payload_of(call) else calls.skip(call, why):
            return True
    return False
