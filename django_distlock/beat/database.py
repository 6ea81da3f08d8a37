"""The scheduler for django-celery-beat's entries."""

import logging
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any, TypeVar

from django.conf import settings
from django.core.exceptions import ValidationError
from django.db import InterfaceError, OperationalError, close_old_connections, router
from django.db.models import F, Q
from django.utils import timezone

from django_distlock import conf

with conf.needs_extra("beat"):
    from celery.utils.time import maybe_make_aware
    from django_celery_beat import schedulers
    from django_celery_beat.models import PeriodicTask, PeriodicTasks

from django_distlock.beat.scheduler import CeleryEntry, Scheduler
from django_distlock.db import compat
from django_distlock.db.private import private_database
from django_distlock.jobs import ledger
from django_distlock.jobs.ticks import MICROSECOND, UTC, from_micros
from django_distlock.models import BeatEntry
from django_distlock.scheduling.loop import Due, Entry
from django_distlock.utils.clock import monotonic
from django_distlock.utils.text import describe

__all__ = ["DatabaseScheduler"]

logger = logging.getLogger("django_distlock")

T = TypeVar("T")

_RELOAD = 300  # seconds; for edits that django-celery-beat does not record, such as update()
# How long a beat may take to notice a new entry.
_NOTICE = timedelta(seconds=schedulers.DEFAULT_MAX_INTERVAL)


class _PeriodicTaskEntry(CeleryEntry):
    def __init__(self, scheduler: Scheduler, task: Any, now: datetime) -> None:
        last_run = _utc(task.last_run_at)  # read first, since ModelEntry invents a missing one
        celery_entry = schedulers.ModelEntry(task, app=scheduler.app)
        super().__init__(scheduler, celery_entry, f"task {task.pk}", last_run)
        self._task = task
        # `date_changed` comes from another node's clock, which may be fast.
        self._changed = min(_utc(task.date_changed) or now, now)

    def counts_from(self, now: datetime) -> datetime:
        # A tick that fell between the entry's creation and our noticing it still counts.
        return self._last_run or min(max(self._changed, now - _NOTICE), now)

    def due(self, row: BeatEntry, now: datetime) -> Due:
        task, last = self._task, from_micros(row.tick)
        start, end = _utc(task.start_time), _utc(task.expires)
        if end and now >= end:
            return Due(None)
        if task.clocked:
            at = self.celery_entry.schedule.clocked_time.astimezone(UTC)
            at = max(at, start or at)
            return Due(None) if row.fired and at == last else Due(at, at <= now)
        if row.fired and not self._last_run:  # disabling a task clears its `last_run_at`
            last = max(last, self._changed)
        if start:
            # Count from one step before `start_time`, so that a tick can fall exactly on it.
            step = self.celery_entry.schedule.run_every if task.interval else MICROSECOND
            last = max(last, start - step) if row.fired or self._last_run else start - step
        return self.schedule(last, now)

    def was_sent(self, tick: datetime) -> bool:
        return tick == self._last_run

    def send(self, tick: datetime, task_id: str) -> None:
        super().send(tick, task_id)
        self._record_run(tick)

    def _record_run(self, tick: datetime) -> None:
        task, at = self._task, tick if settings.USE_TZ else tick.replace(tzinfo=None)
        # Two beats may send the same tick. With this condition, it is counted once.
        is_new = ~Q(last_run_at=at) if task.clocked else ~Q(last_run_at__gte=at)
        values = {"last_run_at": at, "total_run_count": F("total_run_count") + 1}
        if task.one_off:
            values["enabled"] = False

        def record(using: str) -> None:
            PeriodicTask.objects.using(using).filter(is_new, pk=task.pk).update(**values)
            if task.one_off:
                PeriodicTasks.objects.using(using).update(last_update=timezone.now())

        _query(record)


class DatabaseScheduler(Scheduler, schedulers.DatabaseScheduler):  # type: ignore[misc]
    """Like `django_distlock.beat.Scheduler`, for the periodic tasks of django-celery-beat.

    Each tick is sent once, however many beats run. An edit in the admin reaches every beat within
    5 seconds. Celery creates the scheduler, with the arguments of django-celery-beat's own.

    Example:
        Install the `beat` extra, and put this in your settings::

            CELERY_BEAT_SCHEDULER = "django_distlock.beat.database.DatabaseScheduler"
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._reload_at = 0.0
        self._to_install: dict[str, Any] = {}
        self._last_edit: object = None
        super().__init__(*args, **kwargs)

    @property
    def schedule(self) -> dict[str, Any]:
        """The enabled entries by name, as they were last read."""
        return self._celery_entries

    def setup_schedule(self) -> None:
        """Add `beat_schedule`, and Celery's default entries, to the periodic tasks."""
        self.install_default_entries(self.schedule)
        self.update_from_dict(self.app.conf.beat_schedule)

    def update_from_dict(self, mapping: dict[str, Any]) -> None:
        """Store these entries at the next wake-up, so that beat can start without the database."""
        self._to_install.update(mapping)

    def sync(self) -> None:
        """Do nothing, since each run is stored as it is sent."""

    def _current_entries(self) -> dict[str, Entry]:
        # Any new time of the last edit counts, even an earlier one, since nodes' clocks differ.
        last_edit = _query(lambda using: list(PeriodicTasks.objects.using(using).values_list()))
        if self._to_install:
            self._install()
        if last_edit != self._last_edit or monotonic() >= self._reload_at:
            tasks, now = _query(_enabled_tasks), ledger.now()
            entries = [entry for task in tasks if (entry := self._entry_for(task, now))]
            self._entries = {entry.id: entry for entry in entries}
            self._celery_entries = {entry.name: entry.celery_entry for entry in entries}
            self._last_edit, self._reload_at = last_edit, monotonic() + _RELOAD
        return self._entries

    def _install(self) -> None:
        close_old_connections()
        for name, fields in list(self._to_install.items()):
            try:
                self._store(name, fields)
            except Exception as error:
                logger.error("Beat cannot store %r: %s", name, describe(error))
                if isinstance(error, (OperationalError, InterfaceError)):
                    continue  # try again at the next wake-up
            del self._to_install[name]
            self._reload_at = 0
        close_old_connections()

    def _store(self, name: str, fields: dict[str, Any]) -> None:
        try:
            self.Entry.from_entry(name, app=self.app, **fields)
        except ValidationError:  # another beat may have just created it
            self.Entry.from_entry(name, app=self.app, **fields)

    def _entry_for(self, task: Any, now: datetime) -> CeleryEntry | None:
        # ModelEntry may save the task, which was read on our private connection.
        compat.set_database(task, router.db_for_write(PeriodicTask))
        try:
            entry = _PeriodicTaskEntry(self, task, now)
        except Exception as error:
            logger.error("Beat cannot read %r: %s", task.name, describe(error))
            return None
        return entry if task.enabled else None  # ModelEntry disables one with bad arguments


def _enabled_tasks(using: str) -> list[Any]:
    tasks = PeriodicTask.objects.using(using).filter(enabled=True)
    return list(tasks.select_related("interval", "crontab", "solar", "clocked"))


def _query(work: Callable[[str], T]) -> T:
    return private_database(router.db_for_write(PeriodicTask)).query(work)


def _utc(value: datetime | None) -> datetime | None:
    """Read as django-celery-beat does, for which a naive time is in UTC."""
    return value and maybe_make_aware(value).astimezone(UTC)
