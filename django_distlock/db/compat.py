"""Every use of a private or undocumented part of Django.

Any release of Django may change these parts. Each function has a test in tests/test_compat.py
that names what changed, so that the repair is made here and nowhere else.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from datetime import datetime
from functools import cache
from typing import Any, TypeVar

from django.core import management
from django.core.management.base import BaseCommand
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.migrations.executor import MigrationExecutor
from django.db.models import Model
from django.db.utils import load_backend

T = TypeVar("T")
Connection = BaseDatabaseWrapper

# Connections


def databases() -> dict[str, dict[str, Any]]:
    """DATABASES, with Django's defaults filled in and a test runner's changes applied."""
    return connections.settings


def settings_of(connection: Connection) -> dict[str, Any]:
    """The entry of DATABASES that `connection` was made from."""
    return connection.settings_dict


def thread_connections() -> list[Connection]:
    """The connection objects that this thread has used. It creates none."""
    # connections.all(initialized_only=True) takes twice as long, and every release calls this.
    local = connections._connections  # type: ignore[attr-defined]
    return [each for alias in connections.settings if (each := getattr(local, alias, None))]


def close_connections_and_pools() -> None:
    """Close this thread's connections, and psycopg's pools, whose threads a fork would lose."""
    for connection in thread_connections():
        connection.close()
        if hasattr(connection, "close_pool"):  # PostgreSQL, from Django 5.1
            connection.close_pool()


@cache  # a signal in an import can leave its lock held, and so block the renewer
def connection_class(engine: str) -> type[Connection]:
    """The `DatabaseWrapper` class of an ENGINE."""
    return load_backend(engine).DatabaseWrapper  # type: ignore[no-any-return]


def new_connection(cls: type[Connection], settings: dict[str, Any], alias: str) -> Connection:
    """A connection that any thread may use, and that `django.db.connections` does not know."""
    connection = cls(settings, alias)
    connection.inc_thread_sharing()
    vars(connection)["distlock_made"] = True
    return connection


def is_the_sites(connection: Connection) -> bool:
    """Whether it is one of this thread's connections, and not from `new_connection`."""
    return "distlock_made" not in vars(connection) and connection in thread_connections()


def is_in_use(connection: Connection) -> bool:
    """Whether it is open, or was closed inside an `atomic()` that has not ended."""
    return connection.connection is not None or connection.in_atomic_block


def call_from_any_thread(connection: Connection, work: Callable[[Connection], T]) -> T:
    """Call `work(connection)`, though the connection may belong to another thread."""
    connection.inc_thread_sharing()
    try:
        return work(connection)
    finally:
        connection.dec_thread_sharing()


def call_with_connections(given: dict[str, Connection], work: Callable[[], T]) -> T:
    """Call `work`, in which each alias means that connection. DATABASES may lack the alias."""
    local = connections._connections  # type: ignore[attr-defined]
    before = {alias: getattr(local, alias, None) for alias in given}

    def put(values: Mapping[str, Connection | None]) -> None:
        for alias, connection in values.items():
            if connection is not None:
                connections[alias] = connection
            elif hasattr(local, alias):
                del connections[alias]

    try:
        put(given)
        return work()
    finally:
        try:
            put(before)
        except BaseException:  # from a signal handler, which must not leave the site with ours
            put(before)
            raise


# The driver beneath a connection: psycopg, mysqlclient or sqlite3


def driver_connection(connection: Connection) -> Any:
    """The driver's own connection, or None if it is not open."""
    return connection.connection


def connect(connection: Connection) -> Any:
    """Open the connection unless it is open, and return the driver's own."""
    connection.ensure_connection()
    return connection.connection


def connect_unannounced(connection: Connection) -> None:
    """Open a new SQLite connection in autocommit, and send no `connection_created`."""
    with connection.wrap_database_errors:
        connection.connection = connection.get_new_connection(connection.get_connection_params())
        connection.set_autocommit(True)


def force_close(connection: Connection) -> None:
    """Close it even inside a transaction, where Django's `close()` keeps the driver's object."""
    if (opened := connection.connection) is not None:
        connection.connection = None
        with suppress(driver_error(connection)):
            opened.close()


def driver_cursor(connection: Connection) -> Any:
    """A cursor of the driver's, without Django's logging and wrappers. It must be connected."""
    return connection.create_cursor()


def unwrap_cursor(cursor: Any) -> Any:
    """The driver's cursor inside one of Django's."""
    return cursor.cursor


def driver_error(connection: Connection) -> type[Exception]:
    """The base class of the driver's exceptions."""
    return connection.Database.Error  # type: ignore[attr-defined, no-any-return]


def django_errors(connection: Connection) -> AbstractContextManager[None]:
    """A context manager that turns the driver's exceptions into those of `django.db`."""
    return connection.wrap_database_errors


# Differences between databases


def is_mariadb(connection: Connection) -> bool:
    """Whether a connection whose vendor is "mysql" leads to MariaDB."""
    return bool(connection.mysql_is_mariadb)  # type: ignore[attr-defined]


def is_in_memory(connection: Connection) -> bool:
    """Whether an SQLite database has no file."""
    return bool(connection.is_in_memory_db())  # type: ignore[attr-defined]


def can_skip_locked(connection: Connection) -> bool:
    """Whether the database has SELECT ... FOR UPDATE SKIP LOCKED."""
    return connection.features.has_select_for_update_skip_locked


def quote_name(connection: Connection, name: str) -> str:
    """A table's or a column's name, quoted for SQL."""
    return connection.ops.quote_name(name)


def adapt_datetime(connection: Connection, value: datetime | None) -> Any:
    """`value` as the ORM would pass it to the driver."""
    return connection.ops.adapt_datetimefield_value(value)


# Transactions


def in_atomic_block(connection: Connection) -> bool:
    """Whether the connection is inside `atomic()`."""
    return connection.in_atomic_block


def will_run_commit_hooks(connection: Connection) -> bool:
    """Whether the connection is inside an `atomic()` whose end Django will see."""
    return bool(
        connection.in_atomic_block
        and not connection.closed_in_transaction
        # Django runs no commit hook on a database whose transactions it does not manage.
        and connection.settings_dict["AUTOCOMMIT"]
    )


def transaction_has_ended(connection: Connection) -> bool:
    """Whether the last `atomic()` has committed or rolled back. Any thread may ask."""
    # in_atomic_block alone turns false before the COMMIT.
    return not connection.in_atomic_block and (
        connection.autocommit or connection.connection is None
    )


def needs_rollback(connection: Connection) -> bool:
    """Whether an error has left the open transaction unusable."""
    return connection.needs_rollback


def savepoint(connection: Connection) -> str | None:
    """A new savepoint's id, or None outside `atomic()`. Django's own functions need an alias."""
    return connection.savepoint() if connection.in_atomic_block else None


def savepoint_commit(connection: Connection, savepoint_id: str) -> None:
    """Keep what was written since the savepoint."""
    connection.savepoint_commit(savepoint_id)


def savepoint_rollback(connection: Connection, savepoint_id: str) -> None:
    """Undo what was written since the savepoint."""
    connection.savepoint_rollback(savepoint_id)


def count_commit_hooks(connection: Connection) -> int:
    """How many functions wait for the open transaction's commit."""
    return len(connection.run_on_commit)


def add_first_commit_hook(connection: Connection, hook: Callable[[], object]) -> None:
    """Like `on_commit`, but `hook` runs before the others and survives a savepoint's rollback."""
    connection.run_on_commit.insert(0, (set(), hook, False))


# Test cases


def atomic_blocks(connection: Connection) -> list[Any]:
    """The `atomic()` blocks that are open on the connection, outermost first."""
    return connection.atomic_blocks


def is_from_testcase(block: Any) -> bool:
    """Whether a TestCase opened this `atomic()` block around a test or a class of tests."""
    return bool(block._from_testcase)


def before_destroy_test_db(connection: Connection, action: Callable[[], object]) -> None:
    """Call `action` before the test database is dropped. Only the first action is kept."""
    creation = connection.creation
    if "destroy_test_db" not in vars(creation):
        destroy = creation.destroy_test_db

        def act_and_destroy(*args: Any, **kwargs: Any) -> None:
            action()
            destroy(*args, **kwargs)

        vars(creation)["destroy_test_db"] = act_and_destroy  # Django sends no signal


# Models


def set_database(instance: Model, alias: str) -> None:
    """Make `alias` the database that `instance` is saved to and loads its relations from."""
    instance._state.db = alias


def mark_saved(instance: Model, alias: str) -> None:
    """Make an instance that was inserted with raw SQL behave as if `save()` had stored it."""
    instance._state.db, instance._state.adding = alias, False


def concrete_fields(model: type[Model]) -> list[Any]:
    """The model's fields that have a column."""
    return list(model._meta.concrete_fields)


# Migrations


def apply_migrations(connection: Connection, app_label: str) -> None:
    """Apply one app's migrations. Unlike `migrate`, it runs no checks and sends no signals."""
    executor = MigrationExecutor(connection)
    executor.migrate(executor.loader.graph.leaf_nodes(app_label))


def has_pending_migrations(connection: Connection, app_label: str) -> bool:
    """Whether `apply_migrations` has anything to do."""
    executor = MigrationExecutor(connection)
    return bool(executor.migration_plan(executor.loader.graph.leaf_nodes(app_label)))


def without_foreign_keys(connection: Connection) -> AbstractContextManager[None]:
    """A context manager to put around an SQLite transaction in which migrations are to run."""
    return connection.constraint_checks_disabled()


# Management commands


def command_names() -> list[str]:
    """The names of all management commands."""
    return list(management.get_commands())


def load_command(name: str) -> BaseCommand:
    """A new instance of the management command `name`, which must exist."""
    return management.load_command_class(management.get_commands()[name], name)


def called_from_command_line(command: BaseCommand) -> bool:
    """True under `manage.py`, and False under `call_command`."""
    return bool(command._called_from_command_line)  # type: ignore[attr-defined]


def set_called_from_command_line(command: BaseCommand, value: bool) -> None:
    """Choose whether bad arguments make the command exit (True) or raise CommandError."""
    command._called_from_command_line = value  # type: ignore[attr-defined]


def output_streams(command: BaseCommand) -> dict[str, Any]:
    """The streams beneath a command's wrappers, as the options `stdout` and `stderr`."""
    return {"stdout": command.stdout._out, "stderr": command.stderr._out}


# Responses


def mark_logged(response: object) -> None:
    """Keep Django from logging an error response to `django.request`."""
    vars(response)["_has_been_logged"] = True
