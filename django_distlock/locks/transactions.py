"""Waiting for the caller's transactions to end."""

import weakref
from collections.abc import Callable

from django.db import connections

from django_distlock.db import testcases
from django_distlock.db.sql import Connection


def open_transactions() -> list[Connection]:
    """This thread's connections that are inside `atomic()`, a test case's aside."""
    # Not connections.all(), which takes twice as long, at every release.
    opened = connections._connections  # type: ignore[attr-defined]
    return [
        connection
        for alias in connections.settings
        if (connection := getattr(opened, alias, None))
        and connection.in_atomic_block
        and not connection.closed_in_transaction
        # Django runs no commit hook on a database whose transactions it does not manage.
        and connection.settings_dict["AUTOCOMMIT"]
        and not testcases.current_test(connection.alias)
    ]


def after(transactions: list[Connection], action: Callable[[], object]) -> None:
    """Call `action` when the last of `transactions` has committed or rolled back."""
    remaining = {connection.alias for connection in transactions}

    def ended(alias: str) -> None:
        remaining.discard(alias)
        if not remaining:
            action()

    for connection in transactions:
        # First, so that the caller's own hooks find the lock free; and in no savepoint, so that
        # rolling one back does not count.
        connection.run_on_commit.insert(0, (set(), _hook(ended, connection.alias), False))


def have_ended(transactions: list[Connection]) -> bool:
    # in_atomic_block alone turns false before the COMMIT.
    return all(
        not each.in_atomic_block and (each.autocommit or each.connection is None)
        for each in transactions
    )


def before_commit(connection: Connection, action: Callable[[], object]) -> None:
    """Call `action` just before the next commit on `connection`, inside its transaction."""
    own = vars(connection)
    if "distlock_before_commit" not in own:
        actions = own["distlock_before_commit"] = []
        commit = connection.commit

        def act_and_commit() -> None:
            while actions:
                actions.pop()()
            commit()

        own["commit"] = act_and_commit  # Django has no such hook
    own["distlock_before_commit"].append(action)


def _hook(ended: Callable[[str], None], alias: str) -> Callable[[], None]:
    def on_commit() -> None:
        once()

    # Django has no rollback hook, but a rollback discards the commit hooks.
    once = weakref.finalize(on_commit, ended, alias)
    once.atexit = False
    return on_commit
