"""Which nodes may run a job."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

from django_distlock.utils.text import checked_name

_MOST = 1000


def node_patterns(typed: object) -> tuple[str, ...]:
    """Glob patterns, from a list of them or from text with commas or line breaks between them."""
    if isinstance(typed, str):
        typed = [typed]
    items: list[Any] = list(typed) if isinstance(typed, Iterable) else [typed]
    if not all(isinstance(item, str) for item in items):
        raise TypeError(f"nodes must be text or a list of text, such as ['web-*'], not {typed!r}.")
    parts = [part.strip() for item in items for part in item.replace("\n", ",").split(",")]
    if len(parts) > _MOST:
        raise ValueError(f"nodes takes up to {_MOST:,} patterns. Use a glob, such as 'web-*'.")
    if broken := [part for part in parts if part.count("[") != part.count("]")]:
        raise ValueError(
            f"nodes has an open bracket in {broken[0][:50]!r}. Commas divide patterns."
        )
    return tuple(dict.fromkeys(checked_name(part, "A node", 255) for part in parts if part))


def is_among(node: str, patterns: Sequence[str]) -> bool:
    """No pattern means any node. Like host names, patterns ignore case."""
    return not patterns or any(fnmatchcase(node.lower(), each.lower()) for each in patterns)
