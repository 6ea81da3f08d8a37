"""Waiting for the caller's transactions to end."""

import weakref
from collections.abc import Callable

from django_distlock.db import compat, testcases
from django_distlock.db.sql import Connection


def open_transactions() -> list[Connection]:
    """This thread's connections that are inside `atomic()`. Test cases' do not count."""
    return [
        connection
        for connection in compat.thread_connections()
        if compat.will_run_commit_hooks(connection) and not testcases.current_test(connection.alias)
    ]


def after(transactions: list[Connection], action: Callable[[], object]) -> None:
    """Call `action` when the last of `transactions` has committed or rolled back."""
    remaining = {connection.alias for connection in transactions}

    def ended(alias: str) -> None:
        remaining.discard(alias)
        if not remaining:
            action()

    for connection in transactions:
        # Ours runs first, so that the caller's own commit hooks find the lock free.
        compat.add_first_commit_hook(connection, _hook(ended, connection.alias))


def after_rollback(connection: Connection, action: Callable[[], object]) -> None:
    """Call `action` if the outermost transaction on `connection` is rolled back."""

    def on_commit() -> None:
        when_discarded.detach()

    when_discarded = weakref.finalize(on_commit, action)  # see `_hook`
    when_discarded.atexit = False
    compat.add_first_commit_hook(connection, on_commit)


def have_ended(transactions: list[Connection]) -> bool:
    """Whether all of `transactions` have committed or rolled back. Any thread may ask."""
    return all(map(compat.transaction_has_ended, transactions))


def _hook(ended: Callable[[str], None], alias: str) -> Callable[[], None]:
    """A commit hook that calls `ended(alias)` once, after a commit or a rollback."""

    def on_commit() -> None:
        once()

    # Django has no rollback hook, but a rollback discards the commit hooks, and Python then
    # calls the finalizer of the discarded function.
    once = weakref.finalize(on_commit, ended, alias)
    once.atexit = False
    return on_commit
