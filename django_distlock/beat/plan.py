"""One entry of a schedule, as this beat understands it."""

from datetime import datetime
from functools import cached_property
from typing import Any
from uuid import NAMESPACE_OID, uuid5

from django_distlock.beat.timetables import Due, Timetable, timetable
from django_distlock.jobs.ticks import from_micros
from django_distlock.models import BeatEntry
from django_distlock.utils.text import digest


class Plan:
    def __init__(self, entry: Any, identity: object, start: datetime | None) -> None:
        self.entry, self._start = entry, start
        self.id = digest(entry.app.main, identity)
        self.look_at = 0  # when to read its row again, in microseconds on the ledger's clock

    @cached_property
    def timetable(self) -> Timetable:
        return timetable(self.entry.schedule)

    def start(self, now: datetime) -> datetime:
        """What a new row counts from."""
        return self._start or now

    def due(self, row: BeatEntry, now: datetime) -> Due:
        return self.timetable(from_micros(row.tick), now)

    def task_id(self, row: BeatEntry) -> str:
        """The same on every beat, so that a tick that is sent twice is a duplicate."""
        return str(uuid5(NAMESPACE_OID, f"{self.id}:{row.tick}"))

    def was_sent(self, tick: datetime) -> bool:
        """Whether a pending tick is known to have been published."""
        return False

    def note_sent(self, tick: datetime) -> None:
        """Called while the tick is still pending, and perhaps by more than one beat."""
