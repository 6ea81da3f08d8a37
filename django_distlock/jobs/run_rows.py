"""The statements of every audited call, in SQL, since the ORM would more than double their cost."""

from typing import Any, NamedTuple

from django.db import IntegrityError

from django_distlock.db.fields import CharField, TextField, unescape
from django_distlock.db.sql import Connection, execute, fetch
from django_distlock.models import Run

_TABLE = Run._meta.db_table
_COLUMNS = [field.attname for field in Run._meta.concrete_fields if not field.primary_key]
_TIMES = ("tick", "started_at", "finished_at", "keep_until")
_TEXTS = [field for field in Run._meta.concrete_fields if isinstance(field, (CharField, TextField))]
_VALUES = ", ".join(f"%({column})s" for column in _COLUMNS)
_ENDED = """status = %(status)s, reason = %(reason)s, error = %(error)s,
    finished_at = %(finished_at)s, running_under = NULL"""
# A success that was committed with the job's writes stands, whatever is raised afterwards.
_OURS = f"""{_TABLE}.attempt = %(attempt)s AND {_TABLE}.claim = %(claim)s
    AND {_TABLE}.status <> 'succeeded'"""


class Rival(NamedTuple):
    pk: int
    node: str
    pid: int
    task_id: str
    attempt: str
    claim: str


def unfinished(connection: Connection, running_under: str) -> list[tuple[int, str]]:
    sql = f"SELECT id, claim FROM {_TABLE} WHERE running_under = %(value)s"
    return fetch(connection, sql, {"value": running_under})


def find(connection: Connection, column: str, value: str | None) -> Rival | None:
    sql = f"SELECT id, node, pid, task_id, attempt, claim FROM {_TABLE} WHERE {column} = %(value)s"
    for pk, node, pid, task_id, *rest in fetch(connection, sql, {"value": value}):
        return Rival(pk, unescape(node, connection), pid, unescape(task_id, connection), *rest)
    return None


def add(connection: Connection, run: Run) -> Rival | None:
    """Store `run`, unless another has its attempt or its tick: then return that one."""
    # A borrowed connection's transaction must survive the error.
    savepoint = connection.savepoint() if connection.in_atomic_block else None
    try:
        run.pk = _insert(connection, run)
        if savepoint:
            connection.savepoint_commit(savepoint)
    except IntegrityError:
        if savepoint:
            connection.savepoint_rollback(savepoint)
        rival = find(connection, "attempt", run.attempt)
        if not (rival and rival.claim == run.claim):
            if rival := rival or find(connection, "tick_claim", run.tick_claim):
                return rival
            raise
        run.pk = rival.pk  # ours, but the reply was lost
    run._state.db, run._state.adding = connection.alias, False
    return None


def end(connection: Connection, run: Run) -> int:
    sql = f"UPDATE {_TABLE} SET {_ENDED} WHERE {_OURS}"
    return execute(connection, sql, _values(connection, run))


def end_in_transaction(connection: Connection, run: Run) -> int:
    """Like `end`, in the job's own transaction."""
    if connection.vendor != "postgresql":
        return end(connection, run)
    # Under SERIALIZABLE, an UPDATE counts as reading other runs' rows, so that one of two
    # overlapping jobs would fail to commit. An upsert reads nothing.
    columns = ", ".join(map(connection.ops.quote_name, _COLUMNS))
    sql = f"""
        INSERT INTO {_TABLE} (id, {columns}) VALUES (%(id)s, {_VALUES})
        ON CONFLICT (id) DO UPDATE SET {_ENDED} WHERE {_OURS}"""
    return execute(
        connection, sql, _values(connection, run) | {"id": run.pk, "running_under": None}
    )


def _insert(connection: Connection, run: Run) -> int:
    columns = ", ".join(map(connection.ops.quote_name, _COLUMNS))
    returning = " RETURNING id" if connection.vendor == "postgresql" else ""
    with connection.cursor() as cursor:
        sql = f"INSERT INTO {_TABLE} ({columns}) VALUES ({_VALUES}){returning}"
        cursor.execute(sql, _values(connection, run))
        return int(cursor.fetchone()[0] if returning else cursor.lastrowid)


def _values(connection: Connection, run: Run) -> dict[str, Any]:
    adapt = connection.ops.adapt_datetimefield_value
    values = {column: getattr(run, column) for column in _COLUMNS}
    for field in _TEXTS:
        values[field.attname] = field.get_db_prep_value(values[field.attname], connection, True)
    return values | {name: adapt(values[name]) for name in _TIMES} | {"status": str(run.status)}
