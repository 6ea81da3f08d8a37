"""The store's database, configured another way."""

import contextlib

from django.db import connection

from .stores import use_settings


def sql(statement):
    """Run it on Django's own connection, and return its first row, if any."""
    with connection.cursor() as cursor:
        cursor.execute(statement)
        return cursor.fetchone() if cursor.description else None


def databases(store, port=None, *, options=None, **keys):
    """The setting DATABASES, with `keys` and `options` added to the default database."""
    found = store.settings(port)["DATABASES"]
    found["default"] |= keys
    found["default"]["OPTIONS"] |= options or {}
    return {"DATABASES": found}


def configured(store, **changes):
    """Apply `databases(store, **changes)` to this process, in a `with`."""
    return use_settings(store.settings() | databases(store, **changes))


@contextlib.contextmanager
def in_character_set(store, charset, /, **options):
    """Use a database of that character set, which stays for later tests."""
    name = f"in_{charset.lower()}"
    if connection.vendor == "mysql":
        sql(f"CREATE DATABASE IF NOT EXISTS {name} CHARACTER SET {charset}")
    elif not sql(f"SELECT 1 FROM pg_database WHERE datname = '{name}'"):
        sql(f"CREATE DATABASE {name} ENCODING '{charset}' LOCALE 'C' TEMPLATE template0")
    with configured(store, NAME=name, options=options):
        store.empty()
        yield
