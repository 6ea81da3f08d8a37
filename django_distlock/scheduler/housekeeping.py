"""The pruning that schedulers and beats do by themselves."""

import time
from collections.abc import Callable
from typing import TypeVar

from django.db import DatabaseError
from django.db.models import QuerySet

from django_distlock.errors import LockUnavailable
from django_distlock.models import Housekeeping
from django_distlock.operations import pruning
from django_distlock.operations.reading import ledger_is_down
from django_distlock.runs import ledger
from django_distlock.utils.clock import micros, monotonic
from django_distlock.utils.loops import FailureLog

T = TypeVar("T")

FIRST_LOOK, INTERVAL = 20.0, 60.0
_PRUNE_EVERY = micros(3600)
_LEAST_PAUSE = 0.1  # a writer that waits for SQLite tries again at least this often


def rows(work: Callable[[QuerySet[Housekeeping]], T]) -> T:
    """Call `work` with the one row. It is created if the tables were flushed."""
    new = Housekeeping(id=1, since=ledger.now_in_micros())

    def call(using: str) -> T:
        found = Housekeeping.objects.using(using)
        if not found.exists():
            found.bulk_create([new], ignore_conflicts=True)
        return work(found)

    return ledger.query(call)


def prune_if_due(stop: Callable[[], bool] = lambda: False) -> None:
    """Prune until `stop()`, unless a node has in the last hour. A failure is logged, not raised."""
    with FailureLog("Pruning").logged():
        now, row = ledger.now_in_micros(), rows(lambda found: found.get())
        if stop() or abs(now - row.pruned_at) < _PRUNE_EVERY:
            return
        if not rows(lambda found: found.filter(pruned_at=row.pruned_at).update(pruned_at=now)):
            return
        began = monotonic()
        try:
            for _ in pruning.prune(row.since):
                # Live work gets at least two thirds of the database's time.
                time.sleep(min(max(2 * (monotonic() - began), _LEAST_PAUSE), 1))
                if stop():
                    return
                began = monotonic()
        except DatabaseError as error:
            raise LockUnavailable(ledger_is_down(error)) from None
