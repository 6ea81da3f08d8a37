"""Removing old records and what idle locks left behind. Short batches let live work go on."""

from collections.abc import Iterator
from contextlib import nullcontext, suppress
from datetime import datetime, timedelta
from typing import Any

from django.db import DatabaseError, connections, router, transaction
from django.db.models import Exists, Max, OuterRef, Q, QuerySet

from django_distlock import conf
from django_distlock.backends import get_backend
from django_distlock.db import compat, orm
from django_distlock.db.sql import NOW
from django_distlock.errors import LockUnavailable
from django_distlock.jobs.ticks import to_micros
from django_distlock.models import BeatEntry, Call, Event, Guard, Run, SchedulerRow
from django_distlock.operations.jobs import all_jobs, all_runs
from django_distlock.runs import calls, deaths, heartbeat, ledger, steps

_BATCH = 900
_LEFT_TO_THE_SWEEP = 600_000_000  # microseconds. A live scheduler acts within seconds


def prune() -> Iterator[tuple[str, int]]:
    """Yield the kind and the number of the things that each batch removed.

    If a backend is down, everything else is still pruned. LockUnavailable is raised at the end.
    """
    now, using = ledger.now(), conf.ledger_database()
    cutoff, yesterday = now - timedelta(seconds=conf.retention()), now - timedelta(days=1)
    parts = {
        "runs": _runs(now, cutoff),
        "calls": _calls(using, to_micros(now), min(cutoff, yesterday)),
        "heartbeats": _heartbeats(yesterday),
        "schedulers": _unseen(SchedulerRow.objects.using(using), yesterday),
        "events": _events(using, cutoff),
        "jobs": _jobs(using),
        "beat entries": _unseen(BeatEntry.objects.using(using), min(cutoff, yesterday)),
        "row locks": _guards(using),
        **{f"idle locks of {alias!r}": get_backend(alias).prune() for alias in conf.aliases()},
    }
    failures = []
    for what, counts in parts.items():
        try:
            yield from ((what, count) for count in counts if count)
        except LockUnavailable as error:
            failures.append(str(error))
    if failures:
        raise LockUnavailable(" ".join(failures))


def _runs(now: datetime, cutoff: datetime) -> Iterator[int]:
    deaths.look(patient=True)  # with no scheduler, a key that is never used again has no other
    old = all_runs().filter(started_at__lt=orm.stored(cutoff))
    old = old.filter(Q(finished_at__lt=orm.stored(cutoff)) | Q(status=Run.Status.CRASHED))
    yield from _delete(old.exclude(keep_until__gt=orm.stored(now)).order_by("started_at"))


def _calls(using: str, now: int, cutoff: datetime) -> Iterator[int]:
    """Also end the expired calls that no sweep has handled, since they may hold arguments."""
    rows, paused = Call.objects.using(using).defer("payload"), all_jobs().filter(paused=True)
    # One with a message is left for a day to a scheduler or a beat, which can fail its task.
    late = Q(expires_at__lt=now - steps.RECOVERY_LIFE) | Q(payload="")
    late &= Q(due_at__lt=now, expires_at__lt=now - _LEFT_TO_THE_SWEEP)
    for call in rows.filter(late).exclude(job__in=paused.values("name")):
        calls.give_up(call, calls.why_it_expired(call))
        calls.report(call)
    ended = Q(state__in=[Call.State.DONE, Call.State.FAILED])
    never_arrived = Q(handle__isnull=False, number=0, due_at=None)  # a message of `send_once`
    yield from _delete(rows.filter(ended | never_arrived, changed_at__lt=to_micros(cutoff)))


def _heartbeats(cutoff: datetime) -> Iterator[int]:
    yield heartbeat.prune(to_micros(cutoff))


def _unseen(rows: QuerySet[Any], cutoff: datetime) -> Iterator[int]:
    yield from _delete(rows.filter(seen_at__lt=to_micros(cutoff)))


def _events(using: str, cutoff: datetime) -> Iterator[int]:
    events = Event.objects.using(using)
    old = events.filter(created_at__lt=orm.stored(cutoff))
    # Keep each alias's last switch: a deleted SwitchRow is restored from that event.
    for switch, epoch in events.exclude(switch=None).values_list("switch").annotate(Max("epoch")):
        old = old.exclude(switch=switch, epoch__gte=epoch)
    yield from _delete(old)


def _jobs(using: str) -> Iterator[int]:
    unused = all_jobs().filter(~Exists(all_runs().filter(job=OuterRef("name"))), paused=False)
    yield from _delete_unlocked(unused.filter(nodes=[]), using)


def _guards(ledger_alias: str) -> Iterator[int]:
    for using in connections:
        if connections[using].vendor in NOW and router.allow_migrate_model(using, Guard):
            # Another database may be a read replica, or lack the table.
            with nullcontext() if using == ledger_alias else suppress(DatabaseError):
                yield from _delete_unlocked(Guard.objects.using(using), using)


def _delete(rows: QuerySet[Any]) -> Iterator[int]:
    while ids := list(rows.values_list("pk", flat=True)[:_BATCH]):
        yield rows.filter(pk__in=ids).delete()[0]


def _delete_unlocked(rows: QuerySet[Any], using: str) -> Iterator[int]:
    """Delete the rows that no transaction has locked. Only one pass, since live work adds more."""
    can_skip = compat.can_skip_locked(connections[using])
    after = Q()
    while ids := list(rows.filter(after).order_by("pk").values_list("pk", flat=True)[:_BATCH]):
        batch, after = rows.filter(pk__in=ids), Q(pk__gt=ids[-1])
        with transaction.atomic(using) if can_skip else nullcontext():
            if can_skip:
                free = batch.select_for_update(skip_locked=True).values_list("pk", flat=True)
                batch = rows.filter(pk__in=list(free))
            count = batch.delete()[0]
        yield count
