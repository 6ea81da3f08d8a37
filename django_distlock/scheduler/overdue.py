"""Logging the jobs and beat entries that `distlock status` would call overdue."""

import logging
from collections import defaultdict
from collections.abc import Iterator

from django_distlock.errors import LockUnavailable
from django_distlock.operations import overdue
from django_distlock.operations.declared import known_declarations
from django_distlock.operations.findings import Trouble
from django_distlock.operations.jobs import known_jobs, overdue_beat_entries, summaries

logger = logging.getLogger("django_distlock")

INTERVAL = 60.0


class OverdueWatch:
    """Logs one WARNING for each job or beat entry, and each time that it has missed."""

    def __init__(self) -> None:
        self._logged: dict[str, set[str]] = {}  # by name, the lines from when it was last overdue

    def look(self) -> None:
        """Log what is newly overdue. An outage is left for the scheduler's loop to report."""
        found = defaultdict(set)
        try:
            for name, line in _overdue():
                found[name].add(line)
        except LockUnavailable:
            return
        for name, lines in found.items():
            for line in lines - self._logged.get(name, set()):
                logger.warning("%s", line)
            self._logged[name] = lines


def _overdue() -> Iterator[tuple[str, str]]:
    """The name of each thing that is overdue, and the line that `status` prints for it."""
    declared = known_declarations(only_due=True)
    for summary in summaries(known_jobs(declared), declared):
        if summary.overdue_since:
            line = overdue.text("job", summary.job.name, summary.overdue_since)
            was_paused = any(each.trouble is Trouble.MISSED_IN_A_PAUSE for each in summary.findings)
            yield summary.job.name, f"{line} {overdue.PAUSE}" if was_paused else line
    for name, since in overdue_beat_entries():
        yield name, overdue.text("beat entry", name, since)
