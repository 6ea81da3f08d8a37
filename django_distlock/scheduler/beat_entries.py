"""The `BeatEntry` rows that schedulers share. Each function may raise LockUnavailable."""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import or_
from typing import TypeVar

from django.db.models import Q, QuerySet

from django_distlock.models import BeatEntry
from django_distlock.runs import ledger
from django_distlock.utils.batches import batches

T = TypeVar("T")

DISABLED = "disabled"  # in place of a row's signature


def read(ids: Sequence[str]) -> dict[str, BeatEntry]:
    """The rows with those ids, and every row that has a pending tick."""
    found = {}
    for batch in batches(ids, 900) if ids else [()]:
        wanted = Q(id__in=batch) | Q(pending_since__gte=0)
        found.update(_rows(lambda rows, q=wanted: rows.filter(q).in_bulk()))  # type: ignore[misc]
    return found


def create(new: Sequence[BeatEntry]) -> None:
    ordered = sorted(new, key=lambda row: row.id)  # so that two nodes cannot deadlock
    for batch in batches(ordered):
        _rows(lambda rows, b=batch: rows.bulk_create(b, ignore_conflicts=True))  # type: ignore[misc]


def compare_and_set(row: BeatEntry, **values: object) -> bool:
    """Store `values`, unless a tick was claimed or cleared since `row` was read."""
    unchanged = Q(id=row.id, tick=row.tick, pending_since=row.pending_since)
    if changed := _rows(lambda rows: rows.filter(unchanged).update(**values)):
        vars(row).update(values)
    return bool(changed)


def clear_pending(*sent: BeatEntry) -> None:
    """Mark each row's tick as sent, even if another node has taken it over."""
    claimed = reduce(or_, (Q(id=row.id, tick=row.tick) for row in sent))
    _rows(lambda rows: rows.filter(claimed).update(pending_since=None))


def mark_seen(ids: Sequence[str], now: int, unless_since: int) -> None:
    """Record that these entries are still in a schedule, unless another node just did."""
    for batch in batches(ids, 900):
        stale = Q(id__in=batch, seen_at__lt=unless_since)
        _rows(lambda rows, q=stale: rows.filter(q).update(seen_at=now))  # type: ignore[misc]


def mark_disabled(ids: Sequence[str]) -> None:
    """Record that these entries are switched off, so that nothing is expected of them."""
    for batch in batches(ids, 900):
        unmarked = Q(id__in=batch) & ~Q(signature=DISABLED)
        _rows(lambda rows, q=unmarked: rows.filter(q).update(signature=DISABLED, next_due=None))  # type: ignore[misc]


def _rows(work: Callable[[QuerySet[BeatEntry]], T]) -> T:
    return ledger.query(lambda using: work(BeatEntry.objects.using(using)))
