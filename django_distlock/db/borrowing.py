"""The cases in which a private connection cannot work, so that Django's own is used."""

import sqlite3
from contextlib import suppress
from typing import Any

from django.db import connections

from django_distlock.db import testcases
from django_distlock.db.sql import Connection


def borrowed_connection(alias: str, vendor: str, apart: bool) -> Connection | None:
    if testcases.current_test(alias):
        return testcases.main_connection(alias)
    if vendor != "sqlite":
        return None
    own: Any = connections[alias]
    if not apart and blocks_other_connections(own):
        return connections[alias]
    return (testcases.main_connection(alias) or own) if own.is_in_memory_db() else None


def blocks_other_connections(connection: Connection) -> bool:
    """Whether this is an SQLite transaction that has read or written.

    Another connection's write would then wait for it, or make its own next write fail.
    """
    if connection.vendor != "sqlite" or connection.connection is None:
        return False
    if not connection.connection.in_transaction:
        return False
    # Python does not expose sqlite3_txn_state(), but a checkpoint is refused in just this case.
    with suppress(sqlite3.OperationalError):
        connection.connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
        return False
    return True
