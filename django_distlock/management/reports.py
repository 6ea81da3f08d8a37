"""What `manage.py distlock` prints: rows for JSON, and the same rows as aligned tables."""

import unicodedata
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from django_distlock.backends.base import LockState
from django_distlock.db import orm
from django_distlock.models import Run
from django_distlock.operations.jobs import JobSummary, duration
from django_distlock.operations.locks import BackendStatus
from django_distlock.utils.durations import brief
from django_distlock.utils.text import local_time, printable
from django_distlock.wording import reason_of

Row = dict[str, Any]

_DURATIONS = ("held_for", "expires_in", "duration", "typical_duration")
_RUN_FIELDS = ("id", "job", "key", "tick", "status", "reason", "node", "pid", "task_id", "retries")


def lock_rows(status: BackendStatus) -> list[Row]:
    return [
        {
            "name": lock.name,
            "backend": status.alias,
            "node": lock.holder.node,
            "pid": lock.holder.pid,
            "task_id": lock.holder.task_id,
            "token": lock.token,
            "held_for": lock.held_for,
            "expires_in": lock.expires_in,
            "waiters": lock.waiters,
            "revoked": lock.revoked,
        }
        for lock in status.locks
    ]


def waiters_text(lock: LockState) -> str:
    """How many wait, and who the first few are."""
    names = [
        f"{each.node} (pid {each.pid}{f', task {each.task_id}' if each.task_id else ''})"
        for each in lock.first_waiters
    ]
    more = ", ..." if lock.waiters > len(names) else ""
    return f"{lock.waiters}: {', '.join(names)}{more}" if names else str(lock.waiters)


def run_row(run: Run) -> Row:
    names = (*_RUN_FIELDS, "token", "started_at", "finished_at", "error")
    return {name: _aware(getattr(run, name)) for name in names} | {
        "duration": duration(run),
        "reason": reason_of(run),
    }


def backend_row(status: BackendStatus, problem: str) -> Row:
    return {
        "alias": status.alias,
        "backend": status.backend,
        "healthy": not problem,
        "mode": status.mode,
        "fallen_back": status.fallen_back if status.knows_mode else None,
        "epoch": status.epoch if status.knows_mode else None,
        "error": status.error,
    }


def job_row(summary: JobSummary) -> Row:
    schedule = summary.declared.schedule
    return {
        "name": summary.job.name,
        "last_result": summary.last and summary.last.status,
        "last_success": _aware(summary.last_success),
        "typical_duration": summary.typical_duration,
        "failed_keys": summary.failed_keys,
        "waiting_calls": summary.waiting,
        "paused": summary.job.paused,
        "nodes": summary.job.nodes,
        "overdue_since": summary.overdue_since,
        "schedule": schedule and schedule.describe(),
        "next_run": summary.next_run,
    }


def table(rows: Sequence[Row], columns: Sequence[str] = ()) -> str:
    columns = columns or list(rows[0])
    lines = [[column.replace("_", " ").upper() for column in columns]]
    lines += [[_cell(column, row[column]) for column in columns] for row in rows]
    widths = [max(map(_width, cells)) for cells in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(
            text + " " * (width - _width(text)) for text, width in zip(line, widths, strict=True)
        ).rstrip()
        for line in lines
    )


def _cell(column: str, value: Any) -> str:
    if column in _DURATIONS:
        value = brief(value)
    elif isinstance(value, datetime):
        value = local_time(value)
    elif isinstance(value, bool):
        value = "yes" if value else "no"
    elif isinstance(value, list):
        value = ", ".join(map(str, value))
    return "-" if value in (None, "") else printable(value)


def _aware(value: Any) -> Any:
    return orm.loaded(value) if isinstance(value, datetime) else value


def _width(text: str) -> int:
    wide = sum(unicodedata.east_asian_width(char) in "WF" for char in text)
    return len(text) + wide - sum(map(bool, map(unicodedata.combining, text)))
