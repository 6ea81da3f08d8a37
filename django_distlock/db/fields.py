"""Model fields that hold any text, whatever the database's character set."""

from functools import cache
from typing import Any

from django.db import models

from django_distlock.db.charsets import escape, unescape
from django_distlock.utils.text import digest

# Django hands these lookups' values to the database without calling get_db_prep_value().
_PATTERN_LOOKUPS = ("iexact", "contains", "startswith", "endswith", "regex")


class _Escaping:
    """Escapes what the database cannot store, in writes and lookups, and restores it on reads."""

    max_length: int | None

    def get_db_prep_value(self, value: Any, connection: Any, prepared: bool = False) -> Any:
        value = super().get_db_prep_value(value, connection, prepared)  # type: ignore[misc]
        if not isinstance(value, str) or (stored := escape(value, connection)) == value:
            return value
        if self.max_length and len(stored) > self.max_length:
            ending = f"~{digest(value)}"  # keeps long names apart
            return stored[: max(self.max_length - len(ending), 0)] + ending
        return stored

    def from_db_value(self, value: Any, expression: Any, connection: Any) -> Any:
        return unescape(value, connection) if isinstance(value, str) else value

    def get_lookup(self, lookup_name: str) -> Any:
        lookup = super().get_lookup(lookup_name)  # type: ignore[misc]
        return _escaping(lookup) if lookup and lookup_name.endswith(_PATTERN_LOOKUPS) else lookup


@cache
def _escaping(lookup: Any) -> Any:
    class EscapingLookup(lookup):  # type: ignore[misc]
        def process_rhs(self, compiler: Any, connection: Any) -> Any:
            sql, params = super().process_rhs(compiler, connection)
            return sql, _each(escape, list(params), connection)

        def __reduce__(self) -> Any:  # querysets are pickled, and this class cannot be imported
            return _new_lookup, (lookup,), self.__getstate__()

    return EscapingLookup


def _new_lookup(lookup: Any) -> Any:
    return object.__new__(_escaping(lookup))


class _SameColumn:
    """Migrations see Django's field of the same name, since the column is no different."""

    def deconstruct(self) -> Any:
        name, _, args, kwargs = super().deconstruct()  # type: ignore[misc]
        return name, f"django.db.models.{type(self).__name__}", args, kwargs


class CharField(_SameColumn, _Escaping, models.CharField):
    """Django's CharField, for any text."""


class TextField(_SameColumn, _Escaping, models.TextField):
    """Django's TextField, for any text."""


class JSONField(_SameColumn, models.JSONField):
    """Django's JSONField, for a list of any texts. PostgreSQL stores them in its own encoding."""

    def get_db_prep_value(self, value: Any, connection: Any, prepared: bool = False) -> Any:
        return super().get_db_prep_value(_each(escape, value, connection), connection, prepared)

    def from_db_value(self, value: Any, expression: Any, connection: Any) -> Any:
        return _each(unescape, super().from_db_value(value, expression, connection), connection)


def _each(convert: Any, value: Any, connection: Any) -> Any:
    if not isinstance(value, list):
        return value
    return [convert(item, connection) if isinstance(item, str) else item for item in value]


class ExactCharField(_Escaping, models.CharField):
    """Tells "Backup" from "backup" on MySQL too. Migrations import it from here."""

    def db_type(self, connection: Any) -> str:
        exact = " CHARACTER SET utf8mb4 COLLATE utf8mb4_bin" if connection.vendor == "mysql" else ""
        return f"{super().db_type(connection)}{exact}"
