"""The table that a run of the torture ends with."""

from collections import Counter

from .limits import DONE, LIMITS

_KINDS = ("scheduled ticks", "cron ticks", "stored calls")
# Each column is the sum of these counts.
_COLUMNS = {
    "Faults": ["faults"],
    "Grants": ["grants"],
    "Sales": ["sales"],
    "Transfers": ["transfers"],
    "Ticks run": ["ticks"],
    "Stored calls run": [f"stored calls {fate}" for fate in (*DONE, "done on a retry")],
    "Leases lost": ["losses"],
    "Crashes": ["crashes"],
    "Recovered": [f"{kind} recovered" for kind in _KINDS],
    "Overlaps after a Redis failover": ["overlaps after Redis lost data"],
    "Ticks lost to a stated limit": list(LIMITS),
    "Violations": ["violations"],
}


def table(counts):
    """Markdown, from the counts of each set-up that ran."""
    rows = {f"`{name}`": each for name, each in counts.items()}
    rows["All"] = sum(counts.values(), Counter())
    lines = [["Set-up", *_COLUMNS], ["---"] * (len(_COLUMNS) + 1)]
    for name, each in rows.items():
        lines.append([name, *(f"{sum(each[n] for n in names):,}" for names in _COLUMNS.values())])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
