"""Cron lines as people type them, rewritten as cronsim reads them."""

import re

_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_WEEKDAYS = ("sunday", "monday", "tuesday", "wednesday", "thursday", "friday", "saturday")
_MONTHS = (
    *("january", "february", "march", "april", "may", "june", "july"),
    *("august", "september", "october", "november", "december"),
)
# Each field's values and their names, from the seconds to the weekday.
_FIELDS = (
    (range(60), ()),
    (range(60), ()),
    (range(24), ()),
    (range(32), ()),  # BusyBox counts a day 0 when it steps through a range that wraps
    (range(1, 13), _MONTHS),
    (range(7), _WEEKDAYS),
)
_DAY, _WEEKDAY = 3, 5
_RANGE = re.compile(r"(\w+)-(\w+)(?:/0*([1-9][0-9]*))?")
_RANDOM = re.compile(r"(\w*)~(\w*)(/\w+)?")


def normalise(line: str) -> str:
    """Rewrite what cron daemons accept and cronsim does not. Leave the rest as typed."""
    line = line.strip().removeprefix("-")  # which tells cronie not to log the job
    fields = _SHORTHANDS.get(line.lower(), line).split()
    if len(fields) not in (5, 6):
        return " ".join(fields)
    return " ".join(
        ",".join(_term(term, position) for term in field.split(","))
        for position, field in enumerate(fields, start=6 - len(fields))
    )


def _term(term: str, position: int) -> str:
    if term == "?" and position in (_DAY, _WEEKDAY):
        return "*"
    values, names = _FIELDS[position]
    for name in names:  # "friday" and "thurs"
        for word in re.findall(rf"\b{name[:3]}[a-z]+", term, re.IGNORECASE):
            if name.startswith(word.lower()):
                term = term.replace(word, word[:3], 1)
    lowest = 1 if position == _DAY else values.start
    if found := _RANDOM.fullmatch(term):
        # Each host draws its own time from "0~30". A tick that starts at the earliest has them all.
        first, last = found[1] or lowest, found[2] or values[-1]
        return f"{first}-{last}{found[3] or f'/{len(values) + 1}'}"
    if not (found := _RANGE.fullmatch(term)):
        return term
    numbers = {str(value): value for value in values} | ({"7": 7} if position == _WEEKDAY else {})
    numbers |= {name[:3]: value for name, value in zip(names, values, strict=False)}
    start, end = (numbers.get(word.lower().lstrip("0") or "0") for word in found.group(1, 2))
    if start is None or end is None or start <= end:
        return term
    wrapped = [*range(start, values.stop), *range(values.start, end + 1)]  # "sat-sun" and "22-2"
    return ",".join(str(value) for value in wrapped[:: int(found[3] or 1)] if value >= lowest)


def unsupported(line: str) -> str | None:
    """Why a line is refused, if some other scheduler would take it."""
    fields = line.split()
    if line.lower() == "@reboot":
        return "@reboot names no time, so it has no ticks"
    if line.startswith("@"):
        return f"The shorthands are {', '.join(_SHORTHANDS)}"
    if len(fields) == 7:
        return "It has seven fields, and neither a year nor a command may follow the weekday"
    # Where the sixth field is a year, a `?` stands one place earlier than it does here.
    if len(fields) == 6 and (re.match(r"\d{4}", fields[5]) or "?" in (fields[2], fields[4])):
        return "A year is not supported, and the first of six fields is seconds"
    if re.search(r"\bH\b", line):
        return "H is not supported, since only Jenkins knows which time it stands for"
    return None
