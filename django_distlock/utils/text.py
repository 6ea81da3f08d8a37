"""Names, digests and messages."""

import re
from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from hashlib import sha256

from django.conf import settings

_URL_PASSWORD = re.compile(r"(://[^\s:/@]*:)[^\s/]+@")
_SECRET_KEY = re.compile("PASS|AUTH", re.IGNORECASE)
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


def checked_name(name: object, what: str = "A lock name", longest: int = 1000) -> str:
    """`name` as a plain str. Raise ValueError, naming `what`, if a backend could not store it."""
    if not isinstance(name, str):
        raise ValueError(f"{what} must be text, not {type(name).__name__}. Pass a str.")
    if not 0 < len(name) <= longest:
        raise ValueError(f"{what} must have 1 to {longest:,} characters, not {len(name):,}.")
    if _UNSTORABLE.search(name):
        raise ValueError(f"{what} cannot contain NUL or a lone surrogate: {name[:50]!r}.")
    return str.__str__(name)  # its text, whatever a subclass such as an enum prints


def digest(*parts: object) -> str:
    """A short ASCII key for `parts`, which no collation, path or pattern can misread."""
    return sha256("\0".join(map(str, parts)).encode()).hexdigest()[:40]


def suggestion(typed: object, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known names, or else the first few."""
    by_lower = {name.lower(): name for name in sorted(known)}
    near = get_close_matches(str(typed).lower(), by_lower)
    if near:
        return f"Did you mean {' or '.join(repr(by_lower[name]) for name in near)}?"
    return f"Known: {', '.join(map(repr, list(by_lower.values())[:10])) or 'none'}."


def scrub(text: str) -> str:
    """`text` without passwords, and fit for any database."""
    text = _URL_PASSWORD.sub(r"\1***@", _UNSTORABLE.sub("\ufffd", text))
    for name in ("DATABASES", "CACHES", "DISTLOCK"):
        for secret in _secrets(getattr(settings, name, None)):
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
    return text


def printable(text: object) -> str:
    """`text` on one line, with nothing that a terminal would act on."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def describe(error: BaseException) -> str:
    """The error's type and message on one line, without passwords."""
    try:
        message = str(error)
    except Exception as failure:
        message = f"(its __str__ raised {type(failure).__name__})"
    return scrub(" ".join(f"{type(error).__name__}: {message}".split()))


def _secrets(config: object) -> Iterator[str]:
    if isinstance(config, Mapping):
        for key, value in config.items():
            if value and isinstance(value, str) and _SECRET_KEY.search(str(key)):
                yield value
            yield from _secrets(value)
