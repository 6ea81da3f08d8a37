"""The `when` and the `timezone` of a stored schedule. Nothing here does any I/O."""

import re
from datetime import datetime, timedelta, tzinfo
from functools import lru_cache
from typing import NamedTuple

from django.utils.dateparse import parse_datetime

from django_distlock.jobs.ticks import UTC, Cron, Every, parse_once_per, parse_zone, zone_of
from django_distlock.utils.durations import seconds

_DATE = re.compile(r"\d{4}-\d\d?-\d\d?")
_LONGEST = 1100


class When(NamedTuple):
    """Either ticks or one instant, with the zone that they are read and shown in."""

    ticks: Every | Cron | None
    instant: datetime | None
    zone: tzinfo

    def next_after(self, now: datetime) -> datetime:
        """A one-off is due at its time, even if that has passed."""
        return self.ticks.tick_at(now, self.zone).end if self.ticks else self.instant or now


def as_text(when: object) -> str:
    """What `add_schedule` was given, as `Schedule.when`. Raises TypeError or ValueError."""
    if isinstance(when, datetime):
        if when.utcoffset() is None:
            raise ValueError(
                f"when is a naive datetime ({when}), which is another time in each zone. "
                "Give it a tzinfo, as django.utils.timezone.now() does."
            )
        return when.isoformat()
    if not isinstance(when, str):
        return f"{Every(timedelta(seconds=seconds(when, 'when (if not a datetime)')))}s"
    if len(when) > _LONGEST:
        raise ValueError(f"when is over {_LONGEST:,} characters long.")
    return " ".join(when.split())


@lru_cache(maxsize=4096)
def parse_when(text: str, zone_name: str, default: tzinfo | None = None) -> When:
    """`default` is the zone if neither argument names one. Raises ValueError."""
    named = parse_zone(zone_name, "timezone") if zone_name else None
    if _DATE.match(text):
        return When(None, _instant(text, named), named or default or UTC)
    ticks = parse_once_per(text, "when")
    if isinstance(ticks, Every) and ticks.period < timedelta(seconds=1):
        raise ValueError(f"when must be at least a second, not {text!r}.")
    if isinstance(ticks, Cron) and named and str(ticks.zone or named) != str(named):
        raise ValueError(
            f"when is in {ticks.zone}, but timezone is {named}. Leave one of them out."
        )
    return When(ticks, None, named or zone_of(ticks, default or UTC))


def _instant(text: str, zone: tzinfo | None) -> datetime:
    try:
        if not (":" in text and (moment := parse_datetime(text.upper()))):
            raise ValueError("write it as '2030-01-31 08:00'")
        if moment.tzinfo is None and zone is None:
            raise ValueError("it has no offset, so give a timezone")
        if not 1970 <= moment.year <= 6000:
            raise ValueError("its year is not between 1970 and 6000")
    except ValueError as error:
        raise ValueError(f"when={text[:50]!r} is not a time: {error}.") from None
    return moment.astimezone(UTC) if moment.tzinfo or not zone else localise(moment, zone)


def localise(naive: datetime, zone: tzinfo, zone_name: str = "") -> datetime:
    """The instant that a clock's reading means. Raises ValueError if it means none, or two."""
    first, second = (naive.replace(tzinfo=zone, fold=fold) for fold in (0, 1))
    if first.astimezone(UTC).astimezone(zone).replace(tzinfo=None) != naive:
        raise ValueError(f"{naive} does not exist in {zone}, since the clocks went forward.")
    readings = {
        each.astimezone(UTC)
        for each in (first, second)
        if zone is UTC or zone_name in ("", each.tzname())
    }
    if not readings:
        raise ValueError(f"{zone} was not on {zone_name} then. Give an offset, such as +01:00.")
    if len(readings) > 1:
        raise ValueError(
            f"{naive} came twice in {zone}, since the clocks went back. "
            f"Write {first.isoformat()} or {second.isoformat()}."
        )
    return readings.pop()
