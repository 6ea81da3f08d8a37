"""Escapes, such as <U+1F600>, for the characters that a database cannot store."""

import codecs
import re
from weakref import WeakKeyDictionary

from django_distlock.db.sql import Connection, fetch

_ESCAPE = re.compile(r"<U\+((?:10|[1-9A-F])?[0-9A-F]{4})>")
# Text that only looks like an escape has its "<" escaped, so that different texts stay different.
_CANDIDATE = re.compile(rf"[^\0-\x7f]|(?={_ESCAPE.pattern})<")
_STORE_ANYTHING = {"UTF8", "SQL_ASCII", "utf8mb4", "utf16", "utf16le", "utf32", "gb18030", "binary"}
_STORE_16_BITS = {"utf8", "utf8mb3", "ucs2"}
_CODECS = {"latin1": "cp1252", "koi8r": "koi8_r", "KOI8R": "koi8_r"}  # MySQL's are in lower case
_MYSQL_CHARSETS = """
    SELECT character_set_name FROM information_schema.columns
    WHERE table_schema = DATABASE() AND table_name LIKE 'django_distlock_%'
    UNION SELECT @@character_set_connection"""

_mysql_charsets: WeakKeyDictionary[Connection, dict[str, set[str]]] = WeakKeyDictionary()


def escape(text: str, connection: Connection) -> str:
    """`text` as this database can store it. One that has all of Unicode gets it unchanged."""
    if not (_CANDIDATE.search(text) and (charsets := _narrow_charsets(connection))):
        return text

    def replace(match: re.Match[str]) -> str:
        char = match[0]
        fits = char != "<" and all(_fits(char, charset) for charset in charsets)
        return char if fits else f"<U+{ord(char):04X}>"

    return _CANDIDATE.sub(replace, text)


def unescape(text: str, connection: Connection) -> str:
    """The reverse of `escape`."""
    if not (_ESCAPE.search(text) and _narrow_charsets(connection)):
        return text
    return _ESCAPE.sub(lambda match: chr(int(match[1], 16)), text)


def _narrow_charsets(connection: Connection) -> set[str]:
    """The character sets, of our tables and of the connection, that lack part of Unicode."""
    if connection.vendor == "postgresql":
        connection.ensure_connection()
        return {connection.connection.info.parameter_status("server_encoding")} - _STORE_ANYTHING
    if connection.vendor != "mysql":
        return set()
    # Kept by name, because a test runner points the connection at another database.
    known, name = _mysql_charsets.setdefault(connection, {}), connection.settings_dict["NAME"]
    if name not in known:
        known[name] = {charset for (charset,) in fetch(connection, _MYSQL_CHARSETS) if charset}
    return known[name] - _STORE_ANYTHING


def _fits(char: str, charset: str) -> bool:
    if charset in _STORE_16_BITS:
        return ord(char) <= 0xFFFF
    try:
        codecs.encode(char, _CODECS.get(charset, charset.replace("WIN", "cp")))
    except (UnicodeError, LookupError):  # of a set that Python lacks, only ASCII is trusted
        return False
    return True
