"""Which tick an instant belongs to. Pure arithmetic: every instant here is in UTC."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone, tzinfo
from functools import lru_cache
from typing import NamedTuple

from cronsim import CronSim, CronSimError

from django_distlock.utils.durations import seconds

UTC = timezone.utc
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MICROSECOND = timedelta(microseconds=1)
_SECOND = timedelta(seconds=1)
_NEAR = timedelta(days=2)  # more than any clock has changed by
_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


class Tick(NamedTuple):
    """The time from one due time up to the next. A `once_per` job starts once in it."""

    start: datetime
    end: datetime


@dataclass(frozen=True)
class Every:
    """Ticks of a fixed length, counted from the Unix epoch."""

    period: timedelta

    def __str__(self) -> str:
        return f"{self.period.total_seconds():f}".rstrip("0").rstrip(".")

    def tick_at(self, instant: datetime, zone: tzinfo) -> Tick:
        start = instant - (instant - EPOCH) % self.period
        return Tick(start, start + self.period)


@dataclass(frozen=True)
class Cron:
    """Ticks that begin whenever a cron line is due."""

    line: str

    def __str__(self) -> str:
        return self.line

    def next_after(self, instant: datetime, zone: tzinfo) -> datetime:
        fields = self.line.split()
        # As in cron, a line whose minute or hour starts with * follows the wall clock through a
        # clock change. Any other line is a fixed time, which is due once on each local date.
        if len(fields) != 5 or "*" in (fields[0][0], fields[1][0]):
            return self._next_on_wall_clock(instant, zone)
        return self._first_after(instant, zone)

    def _next_on_wall_clock(self, instant: datetime, zone: tzinfo) -> datetime:
        """When the wall clock next matches. cronsim alone assumes changes of whole hours."""
        while True:
            start = instant.replace(microsecond=0) + _SECOND
            offset = _offset(start, zone)
            due = self._first_after(instant + offset, UTC) - offset
            # A clock change can add or remove a match only if it is near `start` or `due`.
            probes = (min(start + _NEAR, due), max(due - _NEAR, start), due)
            changed = next((at for at in probes if _offset(at, zone) != offset), None)
            if changed is None:
                return due
            instant = _last_second_of(offset, zone, start, changed)

    def _first_after(self, instant: datetime, zone: tzinfo) -> datetime:
        # In an hour that repeats, cronsim first gives times from its first pass, which are past.
        for local in CronSim(self.line, instant.astimezone(zone)):
            if (due := local.astimezone(UTC)) > instant:
                return due
        raise CronSimError("It never comes due")

    def tick_at(self, instant: datetime, zone: tzinfo) -> Tick:
        return _cron_tick(self, self.next_after(instant, zone), zone)


def _offset(instant: datetime, zone: tzinfo) -> timedelta:
    return instant.astimezone(zone).utcoffset() or timedelta()


def _last_second_of(offset: timedelta, zone: tzinfo, inside: datetime, past: datetime) -> datetime:
    """Bisect for the last second before the clock changes, between `inside` and `past`."""
    while past - inside > _SECOND:
        middle = (inside + (past - inside) / 2).replace(microsecond=0)
        inside, past = (middle, past) if _offset(middle, zone) == offset else (inside, middle)
    return inside


@lru_cache(maxsize=1024)
def _cron_tick(cron: Cron, end: datetime, zone: tzinfo) -> Tick:
    return Tick(latest(lambda instant: cron.next_after(instant, zone), end - _SECOND), end)


def latest(next_after: Callable[[datetime], datetime], instant: datetime) -> datetime:
    """The last due time at or before `instant`, for due times that are whole seconds.

    It searches forwards only, since cronsim run backwards disagrees about clock changes.
    """
    step = _SECOND
    while (due := next_after(instant - step)) > instant:
        step *= 2
    while step > _SECOND:
        step /= 2
        if (later := next_after(due + step - _SECOND)) <= instant:
            due = later
    return due


def to_micros(instant: datetime) -> int:
    return (instant - EPOCH) // MICROSECOND


def from_micros(micros: int) -> datetime:
    return EPOCH + micros * MICROSECOND


def parse_once_per(spec: object) -> Every | Cron:
    """Parse a duration, a cron line or a shorthand such as "@daily"."""
    if isinstance(spec, str):
        fields = _SHORTHANDS.get(spec.strip().lower(), spec).split()
        if len(fields) > 2 or "*" in spec:
            return _parse_cron(" ".join(fields))
    return Every(timedelta(seconds=seconds(spec, "once_per (if not a cron line)", minimum=0.001)))


def _parse_cron(line: str) -> Cron:
    try:
        if len(line) > 1000:
            raise CronSimError("It is over 1,000 characters long")
        Cron(line).next_after(EPOCH, UTC)
    except CronSimError as error:
        raise ValueError(
            f"once_per={line[:50]!r} is not a valid cron line: {error}. "
            "Write minute, hour, day, month and weekday, such as '59 21 * * *'."
        ) from None
    return Cron(line)
