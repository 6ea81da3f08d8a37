"""Reading the date or time that an operator gives for a backfill."""

import re
from datetime import date, datetime, time, timedelta, tzinfo

from django.utils import timezone
from django.utils.dateparse import parse_date, parse_datetime

from django_distlock import conf
from django_distlock.jobs.spec import JobSpec
from django_distlock.jobs.ticks import UTC, Cron, Every
from django_distlock.jobs.triggers import tick_zone
from django_distlock.jobs.when import localise
from django_distlock.utils.durations import brief
from django_distlock.utils.text import local_time

_DAY = timedelta(days=1)
_ZONE_NAME = re.compile(r"(.*\d) ?([A-Z]{3,5})")  # as `distlock history` prints times


def instant_for(spec: JobSpec, typed: str, now: datetime) -> datetime:
    """An instant in the tick that `typed` means. Raises ValueError if it cannot be backfilled."""
    if not spec.once_per:
        raise ValueError(f"{spec.name} has no schedule or once_per, so it has no ticks.")
    zone = tick_zone(spec.once_per)
    try:
        when = _parse(typed, now.astimezone(zone).date(), zone)
        instant = when if isinstance(when, datetime) else _on_date(spec.once_per, when, zone)
    except OverflowError:
        raise ValueError(f"{typed[:50]!r} is too far from today.") from None
    if instant > now:
        raise ValueError(f"{local_time(instant)} is in the future.")
    if (now - instant).total_seconds() > conf.retention():
        raise ValueError(
            f"{typed[:50]!r} is older than DISTLOCK_RETENTION ({brief(conf.retention())}), so the "
            "ledger no longer knows which ticks ran then."
        )
    return instant


def _parse(typed: str, today: date, zone: tzinfo) -> date | datetime:
    text = " ".join(typed.upper().replace("/", "-").split())
    text = text.replace("YESTERDAY", str(today - _DAY)).replace("TODAY", str(today))
    if re.match(r"\d\d?:", text):
        text = f"{today} {text}"
    text, zone_name = named.groups() if (named := _ZONE_NAME.fullmatch(text)) else (text, "")
    try:
        day = None if zone_name else parse_date(text)
        moment = parse_datetime(text) if ":" in text else None
    except ValueError as error:
        raise ValueError(f"{typed[:50]!r} is not a real date or time: {error}.") from None
    if day:
        return day
    if moment is None or (moment.tzinfo and zone_name):
        raise ValueError(
            f"{typed[:50]!r} is not a date or a time. Write {today}, '{today} 03:00' or yesterday."
        )
    if moment.tzinfo:
        return moment.astimezone(UTC)
    names = {moment.replace(tzinfo=zone, fold=fold).tzname() for fold in (0, 1)}
    if zone_name in ("UTC", "GMT"):
        zone = UTC
    elif zone_name and zone_name not in names:
        zone = timezone.get_default_timezone()  # in which `distlock history` prints times
    return localise(moment, zone, zone_name)


def _on_date(ticks: Every | Cron, day: date, zone: tzinfo) -> datetime:
    """The tick that begins on that date, since its midnight is still in the day before's."""
    start, end = (datetime.combine(d, time(), zone).astimezone(UTC) for d in (day, day + _DAY))
    tick = ticks.tick_at(start, zone)
    if tick.start < start and tick.end < end:
        tick = ticks.tick_at(tick.end, zone)
    if tick.end < end:
        example = f"{tick.start.astimezone(zone):%Y-%m-%d %H:%M}"
        raise ValueError(f"Several ticks begin on {day}. Add a time, such as '{example}'.")
    return max(tick.start, start)
