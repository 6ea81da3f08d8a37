"""One connection outside Django's handler: making it, dropping it and reading its errors."""

import math
from contextlib import suppress

from django.db import Error, ProgrammingError, connections
from django.db.utils import load_backend

from django_distlock.common.text import describe
from django_distlock.db.sql import Connection
from django_distlock.db.watchdog import watchdog
from django_distlock.errors import LockUnavailable

_MYSQL_OUT_OF_SYNC = 2014


class SQLiteLocked(LockUnavailable):
    """The database is well, but another connection is in a write transaction."""


def make_connection(alias: str, timeout: float) -> Connection:
    """In autocommit, for any thread. It connects at its first use."""
    original, vendor = connections.settings[alias], connections[alias].vendor
    options = dict(original["OPTIONS"])
    for unwanted in ("pool", "server_side_binding", "isolation_level"):
        options.pop(unwanted, None)
    if vendor != "sqlite":
        options["connect_timeout"] = math.ceil(timeout)
    if vendor == "mysql":
        options["read_timeout"] = options["write_timeout"] = math.ceil(timeout)
    settings = {**original, "OPTIONS": options, "AUTOCOMMIT": True, "CONN_HEALTH_CHECKS": False}
    connection: Connection = load_backend(original["ENGINE"]).DatabaseWrapper(settings, alias)
    connection.inc_thread_sharing()
    return connection


def disconnect(connection: Connection) -> None:
    watchdog().dismiss(connection)
    # Not connection.close(), which keeps a link that is in a transaction.
    link, connection.connection = connection.connection, None
    connection.in_atomic_block = connection.closed_in_transaction = False
    if link is not None:
        with suppress(connection.Database.Error):  # type: ignore[attr-defined]
            link.close()


def unavailable(connection: Connection, error: Error) -> LockUnavailable:
    message = f"Database {connection.alias!r}: {describe(error)}"
    if connection.vendor == "sqlite" and "is locked" in message:
        return SQLiteLocked(message)
    if isinstance(error, ProgrammingError) or "no such table" in message:
        message += " Has `manage.py migrate` been run?"
    return LockUnavailable(message)


def raise_hidden_interruption(error: BaseException, earlier: BaseException | None) -> None:
    """On MySQL, closing a cursor that a signal interrupted fails, and hides that exception.

    `earlier` is what the caller was already handling, which is none of our business.
    """
    while (hidden := error.__context__) and hidden is not earlier:
        if error.args[:1] == (_MYSQL_OUT_OF_SYNC,) and hidden.args[:1] != error.args[:1]:
            raise hidden from None
        error = hidden
