"""The server settings under which a crash can undo a commit, and which no session can override."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from django.core import checks

from django_distlock.db.private import private_database
from django_distlock.db.sql import Connection, fetch
from django_distlock.errors import LockUnavailable

# For each setting: a safe value, and the SQL for whether the server's is unsafe.
_SETTINGS = {
    "postgresql": {"fsync": ("on", "current_setting('fsync') = 'off'")},
    "mysql": {
        "innodb_flush_log_at_trx_commit": ("1", "@@innodb_flush_log_at_trx_commit IN (0, 2)"),
        # After a crash, the server rolls back what its binary log lacks.
        "sync_binlog": ("1", "@@log_bin AND @@sync_binlog <> 1"),
    },
}


def check_durability(aliases: Iterable[str]) -> Iterator[checks.CheckMessage]:
    """Warn of each such setting on those databases."""
    for alias in sorted(set(aliases)):
        if (database := private_database(alias)).vendor not in _SETTINGS:
            continue
        with suppress(LockUnavailable):  # as before the database's first start
            for name, safe in database.run(_unsafe_settings):
                yield checks.Warning(
                    f"With its value of {name}, database {alias!r} may forget commits in a crash. "
                    "A lock could then have two holders, and a tick two runs.",
                    f"Set {name} = {safe} on the server.",
                    id="django_distlock.W014",
                )


def _unsafe_settings(connection: Connection) -> list[tuple[str, str]]:
    return [
        (name, safe)
        for name, (safe, is_unsafe) in _SETTINGS[connection.vendor].items()
        if fetch(connection, f"SELECT {is_unsafe}")[0][0]
    ]
