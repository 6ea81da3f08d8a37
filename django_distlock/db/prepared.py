"""Statements that PostgreSQL plans once for each connection. Planning is most of their cost."""

import re
from typing import Any

from django_distlock.common.text import digest
from django_distlock.db.sql import Connection, Params, fetch

_PARAMETER = re.compile(r"%\((\w+)\)s")
_SETTINGS = (
    # A plan that was made while the tables were nearly empty must suit them when they are full.
    "SET plan_cache_mode = force_generic_plan; SET enable_seqscan = off; SET jit = off; "
    # A stricter default would fail each statement that had to wait for a row.
    "SET default_transaction_isolation = 'read committed'"
)


class Script:
    """Statements that are sent together, and so form one transaction on the server."""

    def __init__(self, *statements: str) -> None:
        self._plain = "; ".join(statements)
        self._preparations: dict[str, str] = {}
        self._prepared = "; ".join(map(self._call, statements))

    def run(self, connection: Connection, params: Params) -> Any:
        """The first row of the last statement, if it has one."""
        if connection.vendor != "postgresql":
            return next(iter(fetch(connection, self._plain, params)), None)
        session = _session(connection)
        cursor = session.cursor  # the driver's own: Django's wrappers cost as much as a statement
        with connection.wrap_database_errors:
            if not session.is_ours:
                cursor.execute(self._plain, params)
            else:
                for name in self._preparations.keys() - session.prepared:
                    cursor.execute(self._preparations[name])
                    session.prepared.add(name)
                cursor.execute(self._prepared, params)
            if hasattr(cursor, "pgresult"):  # psycopg2 is at the last result already
                while cursor.nextset():
                    pass
            return cursor.fetchone() if cursor.rowcount > 0 else None

    def _call(self, statement: str) -> str:
        name, used = f"distlock_{digest(statement)[:12]}", sorted({*_PARAMETER.findall(statement)})
        types = ", ".join("bigint" if each == "lease" else "text" for each in used)
        numbered = _PARAMETER.sub(lambda match: f"${used.index(match[1]) + 1}", statement)
        self._preparations[name] = f"PREPARE {name} ({types}) AS {numbered}"
        return f"EXECUTE {name} ({', '.join(f'%({each})s' for each in used)})"


class _Session:
    def __init__(self, connection: Connection) -> None:
        self.link = connection.connection
        self.cursor = connection.create_cursor()
        self.prepared: set[str] = set()
        # In a transaction, this is a test case's connection.
        self.is_ours = not connection.in_atomic_block and not is_pooled(connection)
        if self.is_ours:
            with connection.wrap_database_errors:
                self.cursor.execute(_SETTINGS)


def _session(connection: Connection) -> _Session:
    session: _Session | None = vars(connection).get("distlock_session")
    if session is None or session.link is not connection.connection:
        session = vars(connection)["distlock_session"] = _Session(connection)
    return session


def is_pooled(connection: Connection) -> bool:
    """Whether a pooler such as PgBouncer stands between us, so that sessions are not our own."""
    # A pooler makes up the process id that it reports at login.
    real_pid = fetch(connection, "SELECT pg_backend_pid()")[0][0]
    return bool(real_pid != connection.connection.info.backend_pid)
