"""What must hold of ticks, keys and durations for any input. The examples are the same each run."""

import json
import math
from contextlib import contextmanager
from datetime import datetime, timedelta, timezone
from decimal import Decimal
from inspect import signature
from zoneinfo import ZoneInfo

import pytest
from django.db.models import IntegerChoices, TextChoices
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from django_distlock.jobs.keys import Key
from django_distlock.jobs.ticks import EPOCH, MICROSECOND, from_micros, parse_once_per, to_micros
from django_distlock.utils.durations import seconds

seeded = settings(
    max_examples=100,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)

UTC = timezone.utc
DAY = timedelta(days=1)
CENTURY = 100 * 365 * 86400
# Each is a moment at which that zone's clocks changed.
CHANGES = [
    ("UTC", "2024-02-29 00:00"),  # they did not, but it is a leap day
    ("America/New_York", "2024-03-10 07:00"),
    ("America/New_York", "2024-11-03 06:00"),
    ("Europe/Dublin", "2024-10-27 01:00"),
    ("America/Havana", "2024-03-10 05:00"),  # no midnight
    ("America/Havana", "2024-11-03 05:00"),  # two midnights
    ("America/Santiago", "2024-04-07 03:00"),  # back into the day before
    ("Australia/Lord_Howe", "2024-04-06 15:00"),  # by half an hour
    ("Australia/Lord_Howe", "2024-10-05 15:30"),
    ("Pacific/Chatham", "2024-04-06 14:00"),  # at a quarter to the hour
    ("Pacific/Chatham", "2024-09-28 14:00"),
    ("Antarctica/Troll", "2024-03-31 01:00"),  # by two hours
    ("Antarctica/Troll", "2024-10-27 01:00"),
    ("Pacific/Apia", "2011-12-30 10:00"),  # by a whole day
]


@contextmanager
def unless_refused(argument):
    """The block may raise a ValueError, if that names the argument."""
    try:
        yield
    except ValueError as error:
        if argument not in str(error):
            raise


@st.composite
def moments(draw):
    """A zone, and an instant near one of its clock changes."""
    zone, change = draw(st.sampled_from(CHANGES))
    minutes = draw(st.integers(-180, 180) | st.integers(-3000, 3000))
    micros = draw(st.sampled_from([0, -1, 1, 30_000_000]))
    start = datetime.fromisoformat(change).replace(tzinfo=UTC)
    return ZoneInfo(zone), start + timedelta(minutes=minutes, microseconds=micros)


cron_lines = st.tuples(
    st.sampled_from(["*", "*/15", "*/7", "0", "30", "59", "10,50"]),
    st.sampled_from(["*", "*/2", "0", "1", "2", "3", "4", "23", "1-3", "12"]),
    st.sampled_from(["* * *", "* * *", "* * sun", "* * 1-5", "1 * *", "L * *"]),
).map(" ".join)
periods = st.timedeltas(timedelta(milliseconds=1), timedelta(seconds=CENTURY))


@seeded
@given(cron_lines | periods, moments(), st.floats(0, 1))
@example("* */2 * * *", (ZoneInfo("Australia/Lord_Howe"), datetime(2024, 4, 6, 15, tzinfo=UTC)), 0)
def test_ticks_cover_time_without_gaps_or_overlaps(spec, moment, share):
    (zone, instant), rule = moment, parse_once_per(spec)
    tick = rule.tick_at(instant, zone)
    assert tick.start <= instant < tick.end

    last = tick.end - MICROSECOND
    for inside in (tick.start, min(tick.start + (last - tick.start) * share, last), last):
        assert rule.tick_at(inside, zone) == tick
    assert rule.tick_at(tick.end, zone).start == tick.end
    assert rule.tick_at(tick.start - MICROSECOND, zone).end == tick.start


@seeded
@given(st.integers(0, 59), st.integers(0, 4) | st.integers(0, 23), moments())
def test_a_daily_tick_starts_when_the_clock_first_reaches_its_time(minute, hour, moment):
    zone, instant = moment
    tick = parse_once_per(f"{minute} {hour} * * *").tick_at(instant, zone)

    def last_due_by(instant):
        shown = instant.astimezone(zone).replace(tzinfo=None)
        return (shown - timedelta(hours=hour, minutes=minute)).date()

    assert last_due_by(tick.start - MICROSECOND) < last_due_by(tick.start)
    assert last_due_by(tick.start) == last_due_by(tick.end - MICROSECOND)


@seeded
@given(st.sampled_from([5, 15, 20]), st.integers(0, 4) | st.just(23), moments())
def test_a_line_with_a_star_is_due_whenever_the_clock_shows_it(step, hour, moment):
    zone, instant = moment
    tick = parse_once_per(f"*/{step} {hour} * * *").tick_at(instant, zone)

    def matches(instant):
        shown = instant.astimezone(zone)
        return shown.hour == hour and shown.minute % step == 0

    gap = timedelta(minutes=5)
    times = [tick.start + gap * n for n in range((tick.end - tick.start) // gap + 1)]
    assert list(filter(matches, times)) == [tick.start, tick.end]


@seeded
@given(periods, moments())
def test_a_period_counts_from_the_epoch_in_every_zone(period, moment):
    zone, instant = moment
    tick = parse_once_per(period).tick_at(instant, zone)
    assert tick.end - tick.start == period
    assert not (tick.start - EPOCH) % period
    assert from_micros(to_micros(instant)) == instant


@seeded
@given(cron_lines | periods)
def test_a_rule_is_read_back_from_its_text(spec):
    rule = parse_once_per(spec)
    assert parse_once_per(str(rule)) == rule


@seeded
@given(st.text() | st.lists(st.text("0123*/,-#LW", min_size=1, max_size=4)).map(" ".join))
def test_any_text_is_a_rule_or_an_error_that_names_once_per(text):
    with unless_refused("once_per"):
        assert parse_once_per(text).tick_at(EPOCH + DAY, UTC).end > EPOCH + DAY


class Hall(TextChoices):
    MAIN = "main"


class Row(IntegerChoices):
    FRONT = 1


def sell(event, seats=1, *, hall="main", **extras): ...


def key(template, *args, **kwargs):
    return Key(template, signature(sell))(args, kwargs)


texts = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=8)
scalars = (
    st.sampled_from([None, True, False, Hall.MAIN, Row.FRONT])
    | st.integers(-(2**64), 2**64)
    | st.floats()
    | texts
)
values = st.recursive(
    scalars,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(scalars, inner, max_size=3)
    ),
    max_leaves=5,
)


@seeded
@given(values, st.sampled_from(["k{event}", "k{event!r}", lambda event: [event]]))
@example({None: 1, True: 2, math.inf: 3}, "k{event}")
@example([Hall.MAIN, Row.FRONT], "k{event}")
def test_a_direct_call_and_a_message_have_the_same_key(value, template):
    assert key(template, value) == key(template, json.loads(json.dumps(value)))


@seeded
@given(st.dictionaries(texts.map("x{}".format), scalars, max_size=4), st.data())
def test_a_key_does_not_depend_on_order(extras, data):
    shuffled = dict(data.draw(st.permutations(list(extras.items()))))
    assert key("{event}{extras}", extras, **extras) == key("{event}{extras}", shuffled, **shuffled)


@seeded
@given(texts, texts | st.sampled_from(["{seats}", "{", "%s", "<a at 0x7f>"]))
def test_text_in_a_template_or_an_argument_stays_text(literal, argument):
    escaped = literal.replace("{", "{{").replace("}", "}}")
    assert key(f"k{escaped}", argument) == f"k{literal}"
    assert key(f"{escaped}:{{event}}", argument) == f"{literal}:{argument}"


@seeded
@given(st.lists(st.sampled_from([*"{}{}[].!:0rd ", "{event", "{seats}"]), max_size=8).map("".join))
@example("{event:d}")
@example("{event:{seats}d}")
def test_any_template_gives_a_name_or_an_error_that_names_the_key(template):
    with unless_refused("key"):
        assert 0 < len(key(template, ["a"])) <= 1000


@seeded
@given(
    st.decimals(0, 5000, places=3),
    st.sampled_from(["milliseconds", "seconds", "minutes", "hours", "days", "weeks"]),
    st.sampled_from(["{}{}", " {} {} ", "+{}{}\n"]),
    st.sampled_from([str.lower, str.upper]),
)
def test_every_way_to_write_a_duration_agrees(number, unit, layout, case):
    duration = timedelta(**{unit: float(number)})
    text = case(layout.format(number, "ms" if unit == "milliseconds" else unit[0]))
    expected = duration.total_seconds()
    for value in (text, duration, expected, Decimal(expected), f"{expected:f}"):
        assert seconds(value, "wait") == pytest.approx(expected, rel=1e-12, abs=1e-6)


@seeded
@given(st.floats() | st.integers() | st.decimals() | st.fractions() | st.timedeltas() | st.text())
@example(10**400)
@example(Decimal("sNaN"))
def test_any_duration_is_in_range_or_an_error_that_names_it(value):
    with unless_refused("wait"):
        assert 0.1 <= seconds(value, "wait", minimum=0.1) <= CENTURY
