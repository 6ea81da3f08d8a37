"""What a database's errors mean for a request of ours."""

from django.db import InterfaceError, NotSupportedError, OperationalError, ProgrammingError

from django_distlock.errors import LockUnavailable, Refused
from django_distlock.utils.text import describe

# PostgreSQL's SQLSTATEs, and MySQL's and MariaDB's numbers.
_TIMED_OUT = ("57014", "55P03", 1205, 1969, 3024)
_DEADLOCK = ("40P01", 1213)
_FORBIDDEN = ("42501", "25006", 1142, 1290)
_MYSQL_OUT_OF_SYNC = 2014


class SQLiteLocked(LockUnavailable):
    """The database is well, but another connection is in a write transaction."""


def error_code(error: BaseException) -> object:
    """MySQL's error number or PostgreSQL's SQLSTATE, from Django's error or a driver's."""
    if error.args and isinstance(error.args[0], int):
        return error.args[0]
    cause = error.__cause__ or error
    return getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None)


def is_timeout(error: BaseException) -> bool:
    return error_code(error) in _TIMED_OUT


def leaves_connection_usable(error: BaseException) -> bool:
    return error_code(error) in (*_TIMED_OUT, *_DEADLOCK)


def deserves_another_try(error: BaseException) -> bool:
    """True of a connection that a restart broke, and of the loser of a deadlock.

    Also of a prepared statement whose columns a migration changed, which is "not supported".
    """
    passing = isinstance(error, (OperationalError, InterfaceError, NotSupportedError))
    return passing and not is_timeout(error)


def unavailable(alias: str, error: BaseException) -> LockUnavailable:
    message = f"Database {alias!r}: {describe(error)}"
    if "database is locked" in message or "table is locked" in message:
        return SQLiteLocked(message)
    if error_code(error) in _FORBIDDEN:
        return Refused(message)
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
