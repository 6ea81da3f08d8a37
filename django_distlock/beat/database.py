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

from django_distlock.beat.plan import Plan
from django_distlock.beat.scheduler import Scheduler
from django_distlock.beat.timetables import Due
from django_distlock.db.private import private_database
from django_distlock.jobs import ledger
from django_distlock.jobs.ticks import MICROSECOND, UTC, from_micros
from django_distlock.models import BeatEntry
from django_distlock.utils.clock import monotonic
from django_distlock.utils.text import describe

__all__ = ["DatabaseScheduler"]

logger = logging.getLogger("django_distlock")

T = TypeVar("T")

_RELOAD = 300  # for edits that bypass django-celery-beat's change stamp
_NOTICE = timedelta(seconds=schedulers.DEFAULT_MAX_INTERVAL)


class _TaskPlan(Plan):
    def __init__(self, task: Any, app: Any, now: datetime) -> None:
        self._task, self._last_run = task, _utc(task.last_run_at)  # ModelEntry makes one up
        super().__init__(schedulers.ModelEntry(task, app=app), f"task {task.pk}", self._last_run)
        # It was stamped by some other node's clock, which may be fast.
        self._changed = min(_utc(task.date_changed) or now, now)

    def start(self, now: datetime) -> datetime:
        # A tick that fell between the entry's creation and our noticing it still counts.
        return self._last_run or min(max(self._changed, now - _NOTICE), now)

    def due(self, row: BeatEntry, now: datetime) -> Due:
        task, last = self._task, from_micros(row.tick)
        start, end = _utc(task.start_time), _utc(task.expires)
        if end and now >= end:
            return Due(None)
        if task.clocked:
            at = self.entry.schedule.clocked_time.astimezone(UTC)
            at = max(at, start or at)
            return Due(None) if row.fired and at == last else Due(at, at <= now)
        if row.fired and not self._last_run:  # disabling it cleared that
            last = max(last, self._changed)
        if start:
            eve = start - (self.entry.schedule.run_every if task.interval else MICROSECOND)
            last = max(last, eve) if row.fired or self._last_run else eve
        return self.timetable(last, now)

    def was_sent(self, tick: datetime) -> bool:
        return tick == self._last_run

    def note_sent(self, tick: datetime) -> None:
        task, at = self._task, tick if settings.USE_TZ else tick.replace(tzinfo=None)
        # The condition makes this safe to repeat.
        is_new = ~Q(last_run_at=at) if task.clocked else ~Q(last_run_at__gte=at)
        values = {"last_run_at": at, "total_run_count": F("total_run_count") + 1}
        if task.one_off:
            values["enabled"] = False

        def note(using: str) -> None:
            PeriodicTask.objects.using(using).filter(is_new, pk=task.pk).update(**values)
            if task.one_off:
                PeriodicTasks.objects.using(using).update(last_update=timezone.now())

        _query(note)


class DatabaseScheduler(Scheduler, schedulers.DatabaseScheduler):  # type: ignore[misc]
    """Sends each tick of django-celery-beat's entries once, however many beats run."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._reload_at = 0.0
        self._to_install: dict[str, Any] = {}
        self._stamp: object = None
        self._entries: dict[str, Any] = {}
        super().__init__(*args, **kwargs)

    @property
    def schedule(self) -> dict[str, Any]:
        return self._entries

    def setup_schedule(self) -> None:
        self.install_default_entries(self.schedule)
        self.update_from_dict(self.app.conf.beat_schedule)

    def update_from_dict(self, mapping: dict[str, Any]) -> None:
        """Stored by the loop, so that beat can start while the database is down."""
        self._to_install.update(mapping)

    def sync(self) -> None:
        """Each run is stored as it is sent."""

    def _current_plans(self) -> dict[str, Plan]:
        # Any change counts, not only a later one: it is stamped by some other node's clock.
        stamp = _query(lambda using: list(PeriodicTasks.objects.using(using).values_list()))
        if self._to_install:
            self._install()
        if stamp != self._stamp or monotonic() >= self._reload_at:
            tasks, now = _query(_enabled_tasks), ledger.now()
            plans = [plan for task in tasks if (plan := self._plan(task, now))]
            self._plans = {plan.id: plan for plan in plans}
            self._entries = {plan.entry.name: plan.entry for plan in plans}
            self._stamp, self._reload_at = stamp, monotonic() + _RELOAD
        return self._plans

    def _install(self) -> None:
        close_old_connections()
        for name, fields in list(self._to_install.items()):
            try:
                self._store(name, fields)
            except Exception as error:
                logger.error("Beat cannot store %r: %s", name, describe(error))
                if isinstance(error, (OperationalError, InterfaceError)):
                    continue  # for the next wake-up
            del self._to_install[name]
            self._reload_at = 0
        close_old_connections()

    def _store(self, name: str, fields: dict[str, Any]) -> None:
        try:
            self.Entry.from_entry(name, app=self.app, **fields)
        except ValidationError:  # another beat may have just created it
            self.Entry.from_entry(name, app=self.app, **fields)

    def _plan(self, task: Any, now: datetime) -> Plan | None:
        task._state.db = router.db_for_write(PeriodicTask)
        try:
            plan = _TaskPlan(task, self.app, now)
        except Exception as error:
            logger.error("Beat cannot read %r: %s", task.name, describe(error))
            return None
        return plan if task.enabled else None  # ModelEntry disables one with bad arguments


def _enabled_tasks(using: str) -> list[Any]:
    tasks = PeriodicTask.objects.using(using).filter(enabled=True)
    return list(tasks.select_related("interval", "crontab", "solar", "clocked"))


def _query(work: Callable[[str], T]) -> T:
    return private_database(router.db_for_write(PeriodicTask)).query(work)


def _utc(value: datetime | None) -> datetime | None:
    """Read as django-celery-beat does, for which a naive time is in UTC."""
    return value and maybe_make_aware(value).astimezone(UTC)
