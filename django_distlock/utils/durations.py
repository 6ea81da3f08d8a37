"""Durations, as code, settings and command lines give them."""

import logging
import math
import re
from datetime import timedelta
from decimal import Decimal
from functools import lru_cache
from numbers import Real

Duration = float | timedelta | str

logger = logging.getLogger("django_distlock")

_UNIT_NAMES = {
    0.001: "ms msec msecs millisecond milliseconds",
    1: "s sec secs second seconds",
    60: "m min mins minute minutes",
    3600: "h hr hrs hour hours",
    86400: "d day days",
    604800: "w wk wks week weeks",
}
_UNITS = {name: size for size, names in _UNIT_NAMES.items() for name in names.split()}
_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)"
_PART = re.compile(rf"({_NUMBER})\s*([a-z]+)")
_PARTS = re.compile(rf"[-+]?{_PART.pattern}(?:,?\s*(?:(?<=\s)and\s+)?{_PART.pattern})*")
_CALENDAR_UNIT = re.compile(r"\d\s*(mo|mos|months?|y|yrs?|years?)\b")
_LONGEST = 100 * 365 * 86400
SHORTEST_LEASE = 0.1


def seconds(value: object, what: str, *, minimum: float = 0) -> float:
    """`value` in seconds; `what` names it in errors."""
    advice = f"{what} must be seconds, a timedelta or text like '90s', '5m' or '1h'"
    if isinstance(value, timedelta):
        result = value.total_seconds()
    elif isinstance(value, str):
        result = _from_text(value, what, advice)
    elif isinstance(value, (int, float, Decimal, Real)) and not isinstance(value, bool):
        try:
            result = float(value)
        except (OverflowError, ValueError):  # a huge integer, or a signalling NaN
            result = math.nan
    else:
        raise TypeError(f"{advice}, not {value!r}.")
    if not minimum <= result <= _LONGEST:
        raise ValueError(f"{what} must be between {minimum:g} s and 100 years, not {value!r}.")
    return result


def _from_text(typed: str, what: str, advice: str) -> float:
    """Read text such as "90", "5 min" or "1h30m"."""
    text = typed.strip().lower()
    if re.fullmatch(rf"[-+]?{_NUMBER}", text):
        return float(text)
    parts = _PART.findall(text) if _PARTS.fullmatch(text) else []
    if not parts or any(unit not in _UNITS for _, unit in parts):
        why = " Months and years vary in length: give days." if _CALENDAR_UNIT.search(text) else ""
        raise ValueError(f"{advice}, not {typed[:50]!r}.{why}")
    if re.search("M(?![A-Za-z])", typed):
        _warn_of_capital_m(what, typed.strip())
    total: float = sum(float(number) * _UNITS[unit] for number, unit in parts)
    return -total if text.startswith("-") else total


@lru_cache(maxsize=256)  # once for each text, since a Lock may be made for every request
def _warn_of_capital_m(what: str, typed: str) -> None:
    message = "%s is %r, in which M means minutes, not months. Write m for minutes, or give days."
    logger.warning(message, what, typed[:50])


def optional_seconds(value: object, what: str, *, minimum: float = 0) -> float | None:
    return None if value is None else seconds(value, what, minimum=minimum)


def brief(duration: float | None) -> str:
    """Seconds, for people to read."""
    if duration is None:
        return ""
    for unit, size, from_ in (
        ("d", 86400, 172800),
        ("h", 3600, 7200),
        ("min", 60, 120),
        ("s", 1, 1),
    ):
        if duration >= from_:
            return f"{duration / size:.1f} {unit}"
    return f"{duration * 1000:.0f} ms"
