"""What a tick's message carries besides its entry's own options."""

from datetime import datetime, timedelta
from typing import Any

from django_distlock.beat.timetables import shallow_copy
from django_distlock.celery import FIRED_AT


def stamped(original: Any, task_id: str, tick: datetime, now: datetime) -> Any:
    """A copy of the entry, ready to send for `tick`. `now` is on the ledger's clock."""
    entry, options = shallow_copy(original), original.options
    headers = {**(options.get("headers") or {}), FIRED_AT: tick.isoformat()}
    expires = options.get("expires", getattr(entry.app.tasks.get(entry.task), "expires", None))
    # Celery counts these from this node's clock, so a slow beat's ticks would arrive expired.
    for header, seconds in (("expires", expires), ("eta", options.get("countdown"))):
        if seconds and isinstance(seconds, (int, float)):
            headers[header] = (now + timedelta(seconds=seconds)).isoformat()
    entry.options = {"retry": False, **options, "headers": headers, "task_id": task_id}
    return entry
