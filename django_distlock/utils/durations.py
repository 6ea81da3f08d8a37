"""Durations, as code, settings and command lines give them."""

import math
import re
from datetime import timedelta
from decimal import Decimal
from numbers import Real

Duration = float | timedelta | str

_UNITS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_TYPED = re.compile(r"([-+]?(?:\d+(?:\.\d*)?|\.\d+))\s*(ms|[smhdw]?)")
_LONGEST = 100 * 365 * 86400
SHORTEST_LEASE = 0.1


def seconds(value: object, what: str, *, minimum: float = 0) -> float:
    """`value` in seconds; `what` names it in errors."""
    advice = f"{what} must be seconds, a timedelta or text like '90s', '5m' or '1h'"
    if isinstance(value, timedelta):
        result = value.total_seconds()
    elif isinstance(value, str):
        typed = _TYPED.fullmatch(value.strip().lower())
        if not typed:
            raise ValueError(f"{advice}, not {value[:50]!r}.")
        result = float(typed[1]) * _UNITS[typed[2]]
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
