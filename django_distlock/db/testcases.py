"""All that we know of Django's test cases, which wrap each test in a transaction."""

import sys
from threading import current_thread, main_thread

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


def current_test(alias: str | None = None) -> object | None:
    """The transaction that a running test case has wrapped around `alias`, or any database."""
    if "django.test" in sys.modules:
        for name, connection in _main_connections.copy().items():
            if alias in (name, None) and connection.in_atomic_block:
                for block in connection.atomic_blocks[::-1]:
                    if block._from_testcase:  # type: ignore[attr-defined]
                        return block
    return None


def is_running(test: object) -> bool:
    return any(test in each.atomic_blocks for each in _main_connections.copy().values())
