"""Reading and writing the ledger: the tables of jobs and their runs.

Queries use a private connection, so a write survives the caller's rollback. They raise
LockUnavailable if the database fails.
"""

import os
import time
from collections.abc import Callable, Collection, Sequence
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple, TypeVar

from django.core.signals import setting_changed
from django.db import IntegrityError, connections
from django.db.models import Q, QuerySet
from django.db.models.signals import post_migrate, post_save

from django_distlock import conf
from django_distlock.backends.base import Companion
from django_distlock.db import compat, failures, testcases
from django_distlock.db.fields import CharField, TextField, unescape
from django_distlock.db.orm import insert
from django_distlock.db.prepared import PreparedSQL
from django_distlock.db.private import private_database
from django_distlock.db.sql import Connection, execute, fetch, server_time
from django_distlock.errors import LockUnavailable
from django_distlock.jobs import origins
from django_distlock.jobs.spec import Controls, JobSpec, node_patterns
from django_distlock.jobs.ticks import UTC, has_own_zone, stored_form
from django_distlock.locks.lease import Lease, held_lock, release_with
from django_distlock.models import Job, Run
from django_distlock.utils.clock import monotonic

T = TypeVar("T")

_CONTROLS_TTL = 0.75  # so that a change applies within a second
_CLOCK_TTL = 10.0
_WRITE_AGAIN_AFTER = 0.25

# Caches. Each value begins with the monotonic time at which it was read.
_controls: dict[str, tuple[float, Controls]] = {}  # by job
_clock: dict[str, tuple[float, float]] = {}  # the server's offset from monotonic(), by database


def query(work: Callable[[str], T]) -> T:
    """Call `work(using)`, where `using` is the database alias for the ORM."""
    return private_database(conf.ledger_database()).query(work)


def _with_connection(work: Callable[..., T], *args: object) -> T:
    """Call `work(connection, *args)`."""
    return private_database(conf.ledger_database()).run(lambda connection: work(connection, *args))


def runs(work: Callable[[QuerySet[Run]], T]) -> T:
    """Call `work` with all the runs."""
    return query(lambda using: work(Run.objects.using(using)))


def now() -> datetime:
    """The time on the ledger's clock, which all nodes share."""
    alias = conf.ledger_database()
    if testcases.current_test(alias):
        return datetime.fromtimestamp(time.time(), UTC)  # so that a test can travel in time
    asked, offset = _clock.get(alias, (-_CLOCK_TTL, 0))
    if monotonic() >= asked + _CLOCK_TTL:
        asked = monotonic()
        offset = private_database(alias).run(server_time) - monotonic()
        if monotonic() - asked < 0.25:  # a slow reply is too inexact to keep
            _clock[alias] = asked, offset
    return datetime.fromtimestamp(monotonic() + offset, UTC)


def controls(spec: JobSpec) -> Controls:
    """Whether the job is paused or pinned. The first call creates its row."""
    asked, known = _controls.get(spec.name, (-_CONTROLS_TTL, Controls()))
    if monotonic() >= asked + _CONTROLS_TTL:
        asked = monotonic()
        known = query(lambda using: _read_controls(using, spec))
        if not testcases.current_test(conf.ledger_database()):
            _controls[spec.name] = asked, known
    return known


def controls_of(jobs: Collection[str]) -> dict[str, Controls]:
    """The controls of several jobs, in one query."""
    rows = query(lambda using: list(Job.objects.using(using).filter(name__in=jobs)))
    found = {row.name: Controls(row.paused, node_patterns(row.nodes or ())) for row in rows}
    return {name: found.get(name, Controls()) for name in jobs}


def add_job(name: str) -> None:
    """Give a job its row if it has none, so that its runs are listed."""
    query(
        lambda using: Job.objects.using(using).bulk_create([Job(name=name)], ignore_conflicts=True)
    )


def last_known_controls(job: str) -> Controls:
    """The controls to obey while the ledger is down."""
    return _controls.get(job, (0, Controls()))[1]


def _read_controls(using: str, spec: JobSpec) -> Controls:
    rows, once_per = Job.objects.using(using).filter(name=spec.name), stored_form(spec.once_per)
    row = rows.values_list("paused", "nodes", "once_per").first()
    if row is None:
        insert(using, Job(name=spec.name, once_per=once_per))
        return Controls()
    # Only once in each process, or old and new code would overwrite each other during a deploy.
    # The form of a line with a zone changes from tick to tick, so it is exempt.
    if row[2] != once_per and (spec.name not in _controls or has_own_zone(spec.once_per)):
        rows.update(once_per=once_per)
    return Controls(row[0], node_patterns(row[1] or ()))


def _clear_caches(**kwargs: Any) -> None:
    _controls.clear()
    _clock.clear()


setting_changed.connect(_clear_caches)
post_migrate.connect(_clear_caches)  # also sent when a test flushes the database
post_save.connect(_clear_caches, sender=Job)


def runs_of_task(task_id: str) -> list[Run]:
    """The runs with this task id, oldest first."""
    return runs(lambda rows: list(rows.filter(task_id=task_id).order_by("pk")))


def succeeded_run(task_id: str, message_hash: str) -> Run | None:
    """A successful run of this message, or of any copy or retry of it."""
    return runs(
        lambda rows: rows.filter(
            task_id=task_id, attempt__startswith=message_hash, status=Run.Status.SUCCEEDED
        ).first()
    )


def last_start(job_key_hash: str) -> tuple[datetime, str] | None:
    """When a run of this job and key last started, and its origin."""
    found = runs(
        lambda rows: (
            rows.filter(series=job_key_hash)
            .order_by("-started_at")
            .values_list("started_at", "attempt", "reason")
            .first()
        )
    )
    return (found[0], origins.of_run(found[1], found[2])) if found else None


def has_later_tick(job_key_hash: str, first_run: Run) -> bool:
    """Whether a later tick of this job and key has started since `first_run` did."""
    later = Q(series=job_key_hash, started_at__gte=first_run.started_at, tick__gt=first_run.tick)
    return runs(lambda rows: rows.filter(later).exists())


def unmatched_attempt() -> str:
    """A `Run.attempt` for a row that is no attempt of its message, so that no copy finds it."""
    return f"{os.urandom(16).hex()}.0:0"


# Every audited call runs the statements below. The ORM would more than double their cost.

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
    runs(lambda rows: rows.filter(attempt=run.attempt).update(reason=run.reason))


def delete_run(run: Run) -> None:
    """Remove the start of a run whose message goes back to the queue."""
    sql = f"DELETE FROM {_TABLE} WHERE {_OUR_ROW}"
    _with_connection(execute, sql, {"attempt": run.attempt, "run_claim": run.claim})


def keep_trying(write: Callable[[], None], lease: Lease) -> None:
    """Repeat `write` through an outage, since the lock's next holder would record a crash.

    It gives up when the lease is lost, or after one lease, as a renewal may never fail.
    """
    give_up_at = monotonic() + held_lock(lease).claim.lease
    while True:
        try:
            return write()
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
    sql = f"{_END} AND current_setting('transaction_isolation') <> 'serializable'"
    if execute(connection, sql, _end_values(connection, run)):
        return True
    sql = f"""
        INSERT INTO {_TABLE} (id, {_QUOTED_COLUMNS}) VALUES (%(id)s, {_VALUES})
        ON CONFLICT (id) DO UPDATE SET {_SET_END} WHERE {_OUR_ROW}"""
    values = _values(connection, run) | {"id": run.pk, "running_under": None}
    return bool(execute(connection, sql, values))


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
