"""Removing old records and what idle locks left behind. Short batches let live work go on."""

import logging
import time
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
from django_distlock.jobs import crashes, ledger, owed
from django_distlock.jobs.ticks import from_micros, to_micros
from django_distlock.models import (
    BeatEntry,
    Event,
    Guard,
    OwedRun,
    Run,
    SchedulerRow,
    WaitingMessage,
)
from django_distlock.operations.jobs import all_jobs, all_runs
from django_distlock.operations.locks import renewal_interval, show_crashes
from django_distlock.utils.text import local_time, printable

logger = logging.getLogger("django_distlock")

_BATCH = 900
_LEFT_TO_THE_SWEEP = timedelta(minutes=10)  # a live scheduler acts within seconds


def prune() -> Iterator[tuple[str, int]]:
    """Yield the kind and the number of the things that each batch removed.

    If a backend is down, everything else is still pruned. LockUnavailable is raised at the end.
    """
    now, using = ledger.now(), conf.ledger_database()
    cutoff = now - timedelta(seconds=conf.retention())
    steps = {
        "markers of send_once": _waiting_messages(using, now),  # before the runs that spent them
        "runs": _runs(now, cutoff),
        "owed runs": _owed_runs(using, now),
        "schedulers": _schedulers(using, now - timedelta(days=1)),
        "events": _events(using, cutoff),
        "jobs": _jobs(using),
        "beat entries": _beat_entries(using, min(cutoff, now - timedelta(days=1))),
        "row locks": _guards(using),
        **{f"idle locks of {alias!r}": get_backend(alias).prune() for alias in conf.aliases()},
    }
    failures = []
    for what, counts in steps.items():
        try:
            yield from ((what, count) for count in counts if count)
        except LockUnavailable as error:
            failures.append(str(error))
    if failures:
        raise LockUnavailable(" ".join(failures))


def _runs(now: datetime, cutoff: datetime) -> Iterator[int]:
    _record_crashes()
    _finish_lost_runs(now - _LEFT_TO_THE_SWEEP)
    old = all_runs().filter(started_at__lt=orm.stored(cutoff))
    old = old.filter(Q(finished_at__lt=orm.stored(cutoff)) | Q(status=Run.Status.CRASHED))
    yield from _delete(old.exclude(keep_until__gt=orm.stored(now)).order_by("started_at"))


def _record_crashes() -> None:
    """With no scheduler, the key's next holder stores a crash. A key may never have one."""
    running = all_runs().filter(running_under__gte="", status=Run.Status.RUNNING)
    runs = list(running.all())
    if presumed := show_crashes(runs):
        # A missing claim proves no death, so give a live run the time to store `lost`.
        time.sleep(max(map(renewal_interval, presumed)) + crashes.HEARTBEAT)
    gone = {run.pk for run in presumed}
    ended = show_crashes(run for run in running.all() if run.pk in gone)
    ended += [run for run in runs if run.status == Run.Status.LOST]  # released by force
    crashes.record_crashes([run.pk for run in ended], "Its claim is gone, with no end recorded.")


def _finish_lost_runs(silent_since: datetime) -> None:
    """End the runs that went on without their lock, and then gave no more signs of life."""
    lost = all_runs().filter(running_under__gte="", status=Run.Status.LOST)
    silent = lost.filter(finished_at__lt=orm.stored(silent_since)).values_list("pk", flat=True)
    crashes.record_crashes(silent, "It lost its lock, and then recorded no end.")


def _owed_runs(using: str, now: datetime) -> Iterator[int]:
    """Remove the expired calls that no sweep has handled, since they may hold arguments."""
    runs = all_runs().filter(task_id=OuterRef("task_id"))
    # A long run outlives its row's expiry, and its recovery is owed from when it died.
    died_lately = Q(
        status__in=[Run.Status.CRASHED, Run.Status.LOST],
        finished_at__gt=orm.stored(now - owed.RECOVERY_LIFE),
    )
    paused = all_jobs().filter(paused=True).values("name")
    rows = OwedRun.objects.using(using).defer("message")
    expired = (
        rows.filter(expires__lt=to_micros(now - _LEFT_TO_THE_SWEEP))
        .exclude(Exists(runs.filter(crashes.UNFINISHED | died_lately)))
        .exclude(Q(job__in=paused) & ~Q(kind=OwedRun.Kind.TICK))  # as the sweep holds them
    )
    removed = 0
    for row in expired:
        if owed.compare_and_delete(row):
            removed += 1
            logger.warning(
                "Dropped an owed run of %s (%s, from %s): no scheduler or beat handled it.",
                *(printable(row.job), row.kind, local_time(from_micros(row.fired_at))),
            )
    yield removed


def _waiting_messages(using: str, now: datetime) -> Iterator[int]:
    has_run = Exists(all_runs().filter(task_id=OuterRef("task_id")))
    rows = WaitingMessage.objects.using(using)
    yield from _delete(rows.filter(Q(expires__lt=to_micros(now)) | has_run))


def _schedulers(using: str, cutoff: datetime) -> Iterator[int]:
    yield from _delete(SchedulerRow.objects.using(using).filter(seen_at__lt=to_micros(cutoff)))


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


def _beat_entries(using: str, cutoff: datetime) -> Iterator[int]:
    yield from _delete(BeatEntry.objects.using(using).filter(seen_at__lt=to_micros(cutoff)))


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
