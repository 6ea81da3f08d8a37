"""The cases in which a private connection cannot work, so that Django's own is used."""

import sqlite3
import sys
from contextlib import suppress
from threading import current_thread, main_thread
from typing import Any

from django.db import connections
from django.db.backends.signals import connection_created
from django.dispatch import receiver

from django_distlock.db.sql import Connection

# Tests run on the main thread, but the code under test may take locks on any other.
_main_connections: dict[str, Connection] = {}


@receiver(connection_created)
def _remember(connection: Connection, **kwargs: object) -> None:
    if current_thread() is main_thread() and connection in connections.all(initialized_only=True):
        _main_connections[connection.alias] = connection


def main_connection(alias: str) -> Connection | None:
    return _main_connections.get(alias)


def borrowed_connection(alias: str, vendor: str, apart: bool) -> Connection | None:
    if wrapping_test(alias):
        return _main_connections[alias]
    if vendor != "sqlite":
        return None
    own: Any = connections[alias]
    if not apart and blocks_other_connections(own):
        return connections[alias]
    return _main_connections.get(alias, own) if own.is_in_memory_db() else None


def wrapping_test(alias: str | None = None) -> object | None:
    """The transaction that a running test case has wrapped around `alias`, or any database."""
    if "django.test" in sys.modules:
        for name, connection in _main_connections.copy().items():
            if alias in (name, None) and connection.in_atomic_block:
                for block in connection.atomic_blocks[::-1]:
                    if block._from_testcase:  # type: ignore[attr-defined]
                        return block
    return None


def is_open(test: object) -> bool:
    return any(test in each.atomic_blocks for each in _main_connections.copy().values())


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
