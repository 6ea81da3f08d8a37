"""The scheduler for `beat_schedule`. It gives `scheduling.loop` Celery's entries and broker."""

from contextlib import suppress
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any

from django_distlock import conf

with conf.needs_extra("celery"):
    from celery import beat
    from celery.utils.time import maybe_make_aware

from django_distlock.beat.schedules import Schedule, from_celery, shallow_copy
from django_distlock.celery import FIRED_AT
from django_distlock.jobs import ledger
from django_distlock.jobs.ticks import UTC, from_micros
from django_distlock.models import BeatEntry
from django_distlock.scheduling.loop import CannotSend, Due, Entry, Loop
from django_distlock.utils.text import describe, digest


class Scheduler(beat.Scheduler):  # type: ignore[misc]
    """A Celery beat scheduler that sends each tick of `beat_schedule` once, however many beats run.

    Start `celery beat` on every node. The beats share a row for each entry in `DISTLOCK_DATABASE`,
    so there is no leader and no schedule file. Celery creates the scheduler, with the arguments of
    `celery.beat.Scheduler`.

    While the database or the broker is down, nothing is sent. Beat logs the failure and tries
    again each second.

    Example:
        In your settings::

            CELERY_BEAT_SCHEDULER = "django_distlock.beat.Scheduler"
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._loop = Loop(self._current_entries)
        self._entries: dict[str, Entry] = {}  # by row id
        self._celery_entries: dict[str, Any] = {}  # what those were made from, by name
        super().__init__(*args, **kwargs)

    def setup_schedule(self) -> None:
        """Load `beat_schedule`, and Celery's default entries."""
        self.merge_inplace(self.app.conf.beat_schedule)
        self.install_default_entries(self.schedule)

    def tick(self, *args: object, **kwargs: object) -> float:
        """Send what is due, and return the seconds until Celery should call this again."""
        return self._loop.run_once(self.max_interval)

    def _current_entries(self) -> dict[str, Entry]:
        if self.schedule != self._celery_entries:
            celery_entries, entries = dict(self.schedule), []
            for each in celery_entries.values():
                # Not `each.last_run_at`, which defaults to the time on this node's clock.
                given = self.app.conf.beat_schedule.get(each.name, {}).get("last_run_at")
                last_run = given and maybe_make_aware(given).astimezone(UTC)
                entries.append(CeleryEntry(self, each, each.name, last_run))
            self._celery_entries = celery_entries
            self._entries = {entry.id: entry for entry in entries}
        return self._entries

    def _connect(self) -> None:
        # Celery caches `producer` and `connection` on the instance, and connects on first use.
        if "producer" in vars(self):
            return
        connection = self.connection
        if connection.transport.driver_type == "amqp":
            # Otherwise a publish returns before the broker has the message.
            connection.transport_options.setdefault("confirm_publish", True)
        try:
            connection.ensure_connection(max_retries=0)
            self.producer = self.Producer(connection, auto_declare=False)
        except Exception as error:
            self._disconnect()
            raise CannotSend(f"The broker: {describe(error)}") from None

    def _publish(self, celery_entry: Any) -> None:
        beat.info("Scheduler: Sending due task %s (%s)", celery_entry.name, celery_entry.task)
        try:
            self.apply_async(celery_entry, producer=self.producer, advance=False)
        except Exception:
            self._disconnect()
            raise

    def _disconnect(self) -> None:
        self.__dict__.pop("producer", None)
        if connection := self.__dict__.pop("connection", None):
            with suppress(Exception):
                connection.collect()


class CeleryEntry(Entry):
    """One of Celery's `ScheduleEntry` objects, as the loop sees it."""

    def __init__(
        self, scheduler: Scheduler, celery_entry: Any, identity: str, last_run: datetime | None
    ) -> None:
        super().__init__(digest(celery_entry.app.main, identity), celery_entry.name)
        self.celery_entry = celery_entry
        self._scheduler, self._last_run = scheduler, last_run

    @cached_property
    def schedule(self) -> Schedule:
        return from_celery(self.celery_entry.schedule)

    def counts_from(self, now: datetime) -> datetime:
        return self._last_run or now

    def due(self, row: BeatEntry, now: datetime) -> Due:
        return self.schedule(from_micros(row.tick), now)

    def prepare(self) -> None:
        self._scheduler._connect()

    def send(self, tick: datetime, task_id: str) -> None:
        entry, now = shallow_copy(self.celery_entry), ledger.now()
        options = entry.options
        headers = {**(options.get("headers") or {}), FIRED_AT: tick.isoformat()}
        expires = options.get("expires", getattr(entry.app.tasks.get(entry.task), "expires", None))
        # Celery counts these from this node's clock. If that is slow, ticks would arrive expired.
        for header, seconds in (("expires", expires), ("eta", options.get("countdown"))):
            if seconds and isinstance(seconds, (int, float)):
                headers[header] = (now + timedelta(seconds=seconds)).isoformat()
        entry.options = {"retry": False, **options, "headers": headers, "task_id": task_id}
        self._scheduler._publish(entry)
