"""Private autocommit connections, which a caller's rollback cannot undo."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from threading import RLock
from typing import Any, TypeVar

from django.db import Error, InterfaceError, NotSupportedError, OperationalError, connections

from django_distlock.common.clock import monotonic
from django_distlock.common.pool import Pool
from django_distlock.common.process import per_process
from django_distlock.db import borrowing
from django_distlock.db.checks import check_supported
from django_distlock.db.links import (
    disconnect,
    make_connection,
    raise_hidden_interruption,
    unavailable,
)
from django_distlock.db.sql import Connection
from django_distlock.db.watchdog import watchdog
from django_distlock.errors import LockUnavailable

T = TypeVar("T")

TIMEOUT = 2.0
_SQLITE_TIMEOUT = 5.0  # its writers take turns, so a wait there is no sign of a fault
_POOL_SIZE = 4
_TRIES = 3


class PrivateDatabase:
    """This process's own connections to one alias of DATABASES."""

    def __init__(self, alias: str) -> None:
        self.alias = alias
        self.vendor: str = connections[alias].vendor
        self._timeout = _SQLITE_TIMEOUT if self.vendor == "sqlite" else TIMEOUT
        self._pool = Pool(self.new_connection, disconnect, _POOL_SIZE)
        # Renewals never queue behind claims.
        self._reserve = Pool(lambda: self.new_connection(1), disconnect, 1)
        self._borrowing = RLock()

    def run(
        self,
        work: Callable[[Connection], T],
        timeout: float | None = None,
        *,
        urgent: bool = False,
        apart: bool = False,
    ) -> T:
        """Call `work`, which must be safe to repeat. Raise LockUnavailable if that fails.

        With `apart`, it never joins the caller's SQLite transaction, whose view may be old.
        """
        borrowed = borrowing.borrowed_connection(self.alias, self.vendor, apart)
        if borrowed is not None:
            return self._run_borrowed(borrowed, work)
        pool = self._reserve if urgent else self._pool
        result: T = pool.use(self._run_private, work, timeout or self._timeout)
        return result

    def query(
        self, work: Callable[[str], T], timeout: float | None = None, *, apart: bool = False
    ) -> T:
        """Like `run`, for the ORM: `work` is given an alias to pass to `using`."""
        alias = f"distlock:{self.alias}"

        def under_alias(connection: Connection) -> T:
            connections[alias] = connection
            try:
                return work(alias)
            finally:
                with suppress(AttributeError):
                    del connections[alias]

        return self.run(under_alias, timeout, apart=apart)

    def new_connection(self, timeout: float = TIMEOUT) -> Connection:
        self._close_before_test_database_is_dropped()
        return make_connection(self.alias, timeout)

    def close(self) -> None:
        self._pool.close()
        self._reserve.close()

    def _run_private(
        self, connection: Connection, work: Callable[[Connection], T], timeout: float
    ) -> T:
        # A test runner renames the database under our feet.
        name = connections.settings[self.alias]["NAME"]
        if connection.settings_dict["NAME"] != name:
            disconnect(connection)
            connection.settings_dict["NAME"] = name
        deadline, tries, earlier = monotonic() + timeout, _TRIES, sys.exc_info()[1]
        while True:
            try:
                return self._run_until(connection, work, deadline)
            except (Error, connection.Database.Error) as error:  # type: ignore[attr-defined]
                raise_hidden_interruption(error, earlier)
                tries -= 1
                if monotonic() >= deadline and self.vendor != "sqlite":
                    cause = f"no answer in {timeout:g} s"
                    raise LockUnavailable(f"Database {self.alias!r}: {cause}.") from None
                # A link that a restart broke, or the loser of a deadlock, deserves another try.
                # So does a prepared statement whose columns a migration changed ("not supported").
                passing = isinstance(error, (OperationalError, InterfaceError, NotSupportedError))
                if not (tries and passing and connection.connection and monotonic() < deadline):
                    raise unavailable(connection, error) from None
                disconnect(connection)

    def _run_until(
        self, connection: Connection, work: Callable[[Connection], T], deadline: float
    ) -> T:
        try:
            if self.vendor == "postgresql":
                watchdog().watch(connection, deadline)
            connection.ensure_connection()
            if self.vendor == "sqlite":
                milliseconds = max(int((deadline - monotonic()) * 1000) + 1, 1)
                connection.connection.execute(f"PRAGMA busy_timeout = {milliseconds}")
            return work(connection)
        finally:
            watchdog().dismiss(connection)

    def _run_borrowed(self, connection: Connection, work: Callable[[Connection], T]) -> T:
        try:
            if connection is connections[self.alias] and not borrowing.wrapping_test(self.alias):
                return work(connection)
            with self._borrowing:
                connection.inc_thread_sharing()
                try:
                    return work(connection)
                finally:
                    connection.dec_thread_sharing()
        except Error as error:
            raise unavailable(connection, error) from None

    def _close_before_test_database_is_dropped(self) -> None:
        # PostgreSQL will not drop a database that is in use, and Django sends no signal first.
        main = borrowing.main_connection(self.alias)
        if "django.test" in sys.modules and main and "destroy_test_db" not in vars(main.creation):
            destroy = main.creation.destroy_test_db

            @wraps(destroy)
            def close_and_destroy(*args: Any, **kwargs: Any) -> None:
                close_all()
                destroy(*args, **kwargs)

            vars(main.creation)["destroy_test_db"] = close_and_destroy


_databases: Callable[[], dict[str, PrivateDatabase]] = per_process(dict)


def private_database(alias: str) -> PrivateDatabase:
    return _databases().get(alias) or _databases().setdefault(
        alias, PrivateDatabase(check_supported(alias))
    )


def close_all() -> None:
    while _databases():
        _databases().popitem()[1].close()
