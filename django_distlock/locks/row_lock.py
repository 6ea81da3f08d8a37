"""Transactions that hold a row lock on a name."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from django.db import (
    DEFAULT_DB_ALIAS,
    Error,
    InterfaceError,
    OperationalError,
    connections,
    transaction,
)

from django_distlock import conf
from django_distlock.common.clock import monotonic
from django_distlock.common.durations import Duration, optional_seconds
from django_distlock.common.text import checked_name, describe, digest
from django_distlock.db.checks import check_supported
from django_distlock.db.sql import Connection, execute, fetch, on_conflict
from django_distlock.errors import LockBusy, LockUnavailable

_TABLE = "django_distlock_guard"
_LONGEST_WAIT = 2_000_000  # seconds; about the most that fits every server's setting
_MYSQL_TIMEOUT, _MYSQL_DEADLOCK = 1205, 1213
_POSTGRESQL_BUSY = ("55P03", "40P01")


@contextmanager
def transaction_lock(
    name: str, *, using: str | None = None, wait: Duration | None = 60
) -> Iterator[None]:
    """A transaction that holds a row lock on `name` (`SELECT ... FOR UPDATE`), with no lease."""
    with guarded_transaction(checked_name(name), using, optional_seconds(wait, "wait")):
        yield


@contextmanager
def guarded_transaction(
    name: str, using: str | None, wait: float | None, *, durable: bool = False
) -> Iterator[None]:
    try:
        connection = connections[check_supported(conf.database(using or DEFAULT_DB_ALIAS, "using"))]
    except conf.SettingError as error:
        raise ValueError(str(error)) from None
    give_up_at = monotonic() + (_LONGEST_WAIT if wait is None else min(wait, _LONGEST_WAIT))
    outermost = not connection.in_atomic_block
    while True:
        try:
            opened = _begin(connection, digest(name), max(give_up_at - monotonic(), 0), durable)
            break
        except (OperationalError, InterfaceError) as error:
            # On MySQL, those who wait for a new row deadlock if its creator rolls back.
            if outermost and error.args[:1] == (_MYSQL_DEADLOCK,) and monotonic() < give_up_at:
                continue
            if _is_busy(error):
                raise LockBusy(f"Another transaction holds the row lock on {name!r}.") from None
            raise LockUnavailable(f"Database {connection.alias!r}: {describe(error)}") from None
    with opened:
        yield


def _begin(connection: Connection, row: str, wait: float, durable: bool) -> ExitStack:
    atomic = transaction.atomic(using=connection.alias, durable=durable)
    params = {"id": row}
    # Creates the row if need be, and locks it either way.
    upsert = (
        f"INSERT INTO {_TABLE} (id) VALUES (%(id)s) "
        f"{on_conflict(connection.vendor, 'id')} id = %(id)s"
    )
    with ExitStack() as stack:
        if connection.vendor == "sqlite":
            with _waiting(connection, wait):  # BEGIN IMMEDIATE waits too
                stack.enter_context(atomic)
                execute(connection, upsert, params)
        else:
            stack.enter_context(atomic)
            select = f"SELECT 1 FROM {_TABLE} WHERE id = %(id)s FOR UPDATE SKIP LOCKED"
            features = connection.features
            if not (
                features.has_select_for_update_skip_locked and fetch(connection, select, params)
            ):
                with _waiting(connection, wait):
                    execute(connection, upsert, params)
        return stack.pop_all()


@contextmanager
def _waiting(connection: Connection, wait: float) -> Iterator[None]:
    """Limit the wait for the row, then leave the caller's own limit as it was."""
    milliseconds = max(round(wait * 1000), 1)
    read, write, limit = {
        "sqlite": ("PRAGMA busy_timeout", "PRAGMA busy_timeout = {}", milliseconds),
        "postgresql": ("SHOW lock_timeout", "SET LOCAL lock_timeout = '{}'", milliseconds),
        "mysql": (
            "SELECT @@innodb_lock_wait_timeout",
            "SET innodb_lock_wait_timeout = {}",
            math.ceil(wait),
        ),
    }[connection.vendor]
    before = fetch(connection, read)[0][0]
    try:
        execute(connection, write.format(limit))
        yield
    finally:
        with suppress(Error):  # PostgreSQL refuses after an error, and its rollback does the same
            execute(connection, write.format(before))


def _is_busy(error: Error) -> bool:
    cause = error.__cause__
    return (
        (getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None)) in _POSTGRESQL_BUSY
        or error.args[:1] in ((_MYSQL_TIMEOUT,), (_MYSQL_DEADLOCK,))
        or "is locked" in str(error)
    )
