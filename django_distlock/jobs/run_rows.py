"""Storing a run's start and its end in the ledger.

Every audited call runs these statements, and the ORM would more than double their cost. Like the
ledger's other queries, they use a private connection and raise LockUnavailable.
"""

import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from django.db import IntegrityError, connections

from django_distlock import conf
from django_distlock.backends.base import Companion
from django_distlock.db import compat, failures
from django_distlock.db.connection import FLUSH_COMMIT
from django_distlock.db.fields import CharField, TextField, unescape
from django_distlock.db.prepared import PreparedSQL
from django_distlock.db.private import private_database
from django_distlock.db.sql import Connection, execute, fetch
from django_distlock.errors import LockUnavailable
from django_distlock.jobs import ledger, origins
from django_distlock.locks.lease import Lease, held_lock, release_with
from django_distlock.models import Run
from django_distlock.utils.clock import monotonic

T = TypeVar("T")

_WRITE_AGAIN_AFTER = 0.25

_TABLE = Run._meta.db_table
_COLUMNS = [field.attname for field in compat.concrete_fields(Run) if not field.primary_key]
_TIMES = ("tick", "started_at", "finished_at", "keep_until")
_TEXTS = {
    field.attname: field
    for field in compat.concrete_fields(Run)
    if isinstance(field, (CharField, TextField))
}
_VALUES = ", ".join(f"%({column})s" for column in _COLUMNS)
_SET_END = """status = %(status)s, reason = %(reason)s, error = %(error)s,
    finished_at = %(finished_at)s, running_under = NULL,
    tick_claim = %(tick_claim)s, series = %(series)s, keep_until = %(keep_until)s"""
# A success that was committed with the job's writes stands, whatever is raised afterwards.
_OUR_ROW = f"""{_TABLE}.attempt = %(attempt)s AND {_TABLE}.claim = %(run_claim)s
    AND {_TABLE}.status <> 'succeeded'"""
# A job that calls itself has several runs under one claim.
_UNFINISHED = f"""SELECT id FROM {_TABLE}
    WHERE running_under = %(lock)s AND status = 'running' AND claim <> %(claim)s"""
_END = f"UPDATE {_TABLE} SET {_SET_END} WHERE {_OUR_ROW}"
# If a crash undid a job's commit, its caller would have been told of a success that never was.
_AND_FLUSH = f"RETURNING {FLUSH_COMMIT.format(local=True)}"
_PREPARED_END = PreparedSQL(f"{_END} RETURNING id")
_QUOTED_COLUMNS = ", ".join(f'"{column}"' for column in _COLUMNS)
_PREPARED_INSERT = PreparedSQL(
    f"""INSERT INTO {_TABLE} ({_QUOTED_COLUMNS}) VALUES ({_VALUES})
    RETURNING id, ARRAY({_UNFINISHED})"""
)


class ConflictingRun(NamedTuple):
    """The run that already has a tick or an attempt."""

    pk: int
    node: str
    pid: int
    task_id: str
    attempt: str
    claim: str
    origin: str

    def __str__(self) -> str:
        return f"{self.node} (pid {self.pid})"


def unmatched_attempt() -> str:
    """A `Run.attempt` for a row that is no attempt of its message, so that no copy finds it."""
    return f"{os.urandom(16).hex()}.0:0"


def unfinished_runs(running_under: str, our_claim: str) -> list[int]:
    """The ids of other claims' runs under this lock that have recorded neither end nor loss."""
    params = {"lock": running_under, "claim": our_claim}
    return [pk for (pk,) in _with_connection(fetch, _UNFINISHED, params)]


def find_tick(tick_claim: str) -> ConflictingRun | None:
    """The run that has claimed this tick."""
    return _with_connection(_find, "tick_claim", tick_claim)


def insert_run(run: Run, unfinished: list[int] | None = None) -> ConflictingRun | None:
    """Store `run`. If another run has its attempt or its tick, return that one instead.

    Args:
        unfinished: Gets the ids of the `unfinished_runs` under its lock, if it is stored.
    """
    return _with_connection(_insert_unless_taken, run, unfinished)


def end_run(run: Run) -> bool:
    """Store how `run` ended. Return False if its row is missing, or has already succeeded."""
    if run.pk is None:
        # Its INSERT had no answer. Taking the unique attempt keeps that from landing later.
        insert_run(run)
    return _with_connection(_update_end, run)


def end_with_release(run: Run, lease: Lease) -> bool:
    """Store how `run` ended, and release its lock, in one transaction. Return whether that worked.

    If not, store the end with `end_run`, and then call `finish_release`.
    """
    companion = Companion(conf.ledger_database(), _END, partial(_end_values, run=run))
    return run.pk is not None and release_with(lease, companion)


def update_reason(run: Run) -> None:
    ledger.runs(lambda rows: rows.filter(attempt=run.attempt).update(reason=run.reason))


def delete_run(run: Run) -> None:
    """Remove the start of a run whose message goes back to the queue."""
    sql = f"DELETE FROM {_TABLE} WHERE {_OUR_ROW}"
    _with_connection(execute, sql, {"attempt": run.attempt, "run_claim": run.claim})


def keep_trying(work: Callable[[], T], lease: Lease, *, patient: bool) -> T:
    """Repeat `work` through an outage, since the lock's next holder would record a crash.

    It gives up when the lease is lost, or after one lease, as a renewal may never fail.
    Unless `patient`, it tries once.
    """
    if not patient:
        return work()
    give_up_at = monotonic() + held_lock(lease).claim.lease
    while True:
        try:
            return work()
        except LockUnavailable as error:
            if lease.lost or monotonic() > give_up_at or not failures.may_pass_soon(error):
                raise
        time.sleep(_WRITE_AGAIN_AFTER)


def end_run_in_transaction(run: Run) -> bool:
    """Like `end_run`, but in the job's own transaction, so that it commits with the job's work."""
    connection = connections[conf.ledger_database()]
    if connection.vendor != "postgresql":
        return _update_end(connection, run)
    # Under SERIALIZABLE, an UPDATE counts as reading other runs' rows, so that one of two
    # overlapping jobs would fail to commit. An upsert reads nothing, but takes longer.
    sql = f"{_END} AND current_setting('transaction_isolation') <> 'serializable' {_AND_FLUSH}"
    if execute(connection, sql, _end_values(connection, run)):
        return True
    sql = f"""
        INSERT INTO {_TABLE} (id, {_QUOTED_COLUMNS}) VALUES (%(id)s, {_VALUES})
        ON CONFLICT (id) DO UPDATE SET {_SET_END} WHERE {_OUR_ROW} {_AND_FLUSH}"""
    values = _values(connection, run) | {"id": run.pk, "running_under": None}
    return bool(execute(connection, sql, values))


def _with_connection(work: Callable[..., T], *args: object) -> T:
    """Call `work(connection, *args)`."""
    return private_database(conf.ledger_database()).run(lambda connection: work(connection, *args))


def _update_end(connection: Connection, run: Run) -> bool:
    if connection.vendor == "postgresql":
        return bool(_PREPARED_END.run(connection, _end_values(connection, run)))
    return bool(execute(connection, _END, _end_values(connection, run)))


def _find(connection: Connection, column: str, value: str | None) -> ConflictingRun | None:
    columns = "id, node, pid, task_id, attempt, claim, reason"
    sql = f"SELECT {columns} FROM {_TABLE} WHERE {column} = %(value)s"
    for pk, node, pid, task_id, attempt, claim, reason in fetch(connection, sql, {"value": value}):
        node, task_id = unescape(node, connection), unescape(task_id, connection)
        origin = origins.of_run(attempt, unescape(reason, connection))
        return ConflictingRun(pk, node, pid, task_id, attempt, claim, origin)
    return None


def _insert_unless_taken(
    connection: Connection, run: Run, unfinished: list[int] | None
) -> ConflictingRun | None:
    values = _values(connection, run) | {"lock": run.running_under or None}

    def find_unfinished() -> list[int]:
        rows = [] if unfinished is None else fetch(connection, _UNFINISHED, values)
        return [pk for (pk,) in rows]

    # This may be the caller's connection, whose transaction must survive an IntegrityError.
    savepoint = compat.savepoint(connection)
    try:
        if connection.vendor == "postgresql":
            run.pk, earlier = _PREPARED_INSERT.run(connection, values)
        else:  # the INSERT comes last, so that a failure of the read leaves no row
            earlier, run.pk = find_unfinished(), _insert(connection, values)
        if savepoint:
            compat.savepoint_commit(connection, savepoint)
    except IntegrityError:
        if savepoint:
            compat.savepoint_rollback(connection, savepoint)
        other = _find(connection, "attempt", run.attempt)
        if not (other and other.claim == run.claim):
            if other := other or _find(connection, "tick_claim", run.tick_claim):
                return other
            raise
        # Our own row: an earlier try stored it, but the reply was lost.
        run.pk, earlier = other.pk, find_unfinished()
    compat.mark_saved(run, connection.alias)
    if unfinished is not None:
        unfinished[:] = earlier
    return None


def _insert(connection: Connection, values: dict[str, Any]) -> int:
    columns = ", ".join(compat.quote_name(connection, column) for column in _COLUMNS)
    with connection.cursor() as cursor:
        cursor.execute(f"INSERT INTO {_TABLE} ({columns}) VALUES ({_VALUES})", values)
        return int(cursor.lastrowid)


def _values(connection: Connection, run: Run, columns: Sequence[str] = _COLUMNS) -> dict[str, Any]:
    values = {column: getattr(run, column) for column in columns}
    for column, value in values.items():
        if value and column in _TEXTS:
            values[column] = _TEXTS[column].get_db_prep_value(value, connection, True)
        elif value and column in _TIMES:
            values[column] = compat.adapt_datetime(connection, value)
    return values | {"status": str(run.status), "run_claim": run.claim}


_end_values = partial(_values, columns=[column for column in _COLUMNS if f"({column})" in _END])
