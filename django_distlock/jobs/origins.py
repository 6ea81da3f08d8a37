"""Telling apart different jobs that a default name or key has merged into one.

A call's origin is what the default leaves out, such as a command's arguments, a method's class or
a tenant's schema. It is stored with the lock and with the run. A call that is skipped because of
another origin is no mere copy, so it warns. An empty origin is unknown, and never warns.
"""

import inspect
import json
import logging
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS, connections
from django.utils.crypto import salted_hmac

from django_distlock.jobs.spec import JobSpec
from django_distlock.jobs.wrappers import signature_of
from django_distlock.utils.text import digest, printable

logger = logging.getLogger("django_distlock")

_FINGERPRINT = re.compile(r"args-(?P<secret_key>[0-9a-f]{6})-[0-9a-f]{12}")
_NOTE = re.compile(r"Called for \[(.*?)\]\.")

# What the first function with each default name was made of. None once a second has differed.
_first_with_name: dict[str, object] = {}


def of_command(arguments: Sequence[str]) -> str:
    """The origin of a command line that is named after its command."""
    return _fingerprint(list(arguments))


def of_call(
    spec: JobSpec,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    default_name: bool,
) -> str:
    """The origin of a call that has the default key."""
    parts = []
    if default_name:
        # Without once_per or min_interval, the lock only keeps two calls from overlapping.
        if spec.needs_ledger:
            parts.append(_arguments(function, args, kwargs))
        if args:
            parts.append(_sharing_class(function, args[0]))
        if function.__module__ == "__main__":
            script = getattr(sys.modules["__main__"], "__file__", "")
            parts.append(script and f"script {os.path.basename(script)!r}")
    if schema := getattr(connections[DEFAULT_DB_ALIAS], "schema_name", None):  # django-tenants
        parts.append(f"schema {schema!r}")
    return printable(" in ".join(filter(None, parts))).replace("].", "]")[:500]


def _fingerprint(value: object) -> str:
    """A digest that is keyed, or it would let a reader guess a password among the arguments."""

    def sign(value: object) -> str:
        text = json.dumps(value, sort_keys=True, default=lambda other: None)
        return salted_hmac(__name__, text, algorithm="sha256").hexdigest()

    try:
        return f"args-{sign(None)[:6]}-{sign(value)[:12]}"
    except (ImproperlyConfigured, TypeError, ValueError, RecursionError):  # no key, or not JSON
        return ""


def _arguments(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    """A fingerprint of the arguments that JSON can hold. Others may differ from node to node."""
    try:
        bound = signature_of(function).bind(*args, **kwargs)
    except (TypeError, ValueError):  # a decorator below ours may supply the rest, or hide them
        return ""
    bound.apply_defaults()
    plain = (str, int, float, list, tuple, dict, type(None))
    values = [each for each in bound.arguments.values() if issubclass(type(each), plain)]
    fingerprint = _fingerprint(values) if values else ""
    return fingerprint and f"arguments {fingerprint}"


def _sharing_class(function: Callable[..., Any], first_argument: Any) -> str:
    """The class that a method was called on, if several classes have that method."""
    # Not isinstance(), which would evaluate a lazy object.
    cls = first_argument if issubclass(type(first_argument), type) else type(first_argument)
    owner = function.__qualname__.rpartition(".")[0]
    if not any(base.__qualname__ == owner and type.__subclasses__(base) for base in cls.__mro__):
        return ""
    task = getattr(cls, "name", None) if hasattr(cls, "apply_async") else None
    return f"class {cls.__module__}.{cls.__qualname__}" + (f" (task {task!r})" if task else "")


# The ledger has no column for an origin, since new code must be able to run on the old tables.
# A command's goes into the random part of `Run.attempt`. A message's attempt has no such part, so
# any other origin opens `Run.reason`, where it also tells an operator whose run it was.


def for_attempt(origin: str) -> str:
    return f"{origin}-" if _FINGERPRINT.fullmatch(origin) else ""


def for_reason(origin: str) -> str:
    return f"Called for [{origin}]." if origin and not for_attempt(origin) else ""


def of_run(attempt: str | None, reason: str) -> str:
    if command := _FINGERPRINT.match(attempt or ""):
        return command[0]
    return note[1] if (note := _NOTE.match(reason)) else ""


def clash(ours: str, theirs: str) -> str:
    """What to tell the user if the two origins are different jobs. Otherwise an empty string."""
    if not (ours and theirs) or ours == theirs:
        return ""
    our_print, their_print = _FINGERPRINT.search(ours), _FINGERPRINT.search(theirs)
    if our_print and their_print and our_print["secret_key"] != their_print["secret_key"]:
        return ""  # fingerprints that were made with different keys say nothing
    commands = _FINGERPRINT.fullmatch(ours), _FINGERPRINT.fullmatch(theirs)
    if all(commands):
        return (
            "A different command line took it, and both are named after their command. "
            "Give each its own --name."
        )
    if any(commands):  # only a name that someone chose can join a command and a function
        return ""
    return (
        f"That call was for {theirs}, and this one is for {ours}, but by default they are one "
        "job. Give each its own name= or key=."
    )


def warn_if_name_is_taken(name: str, function: Callable[..., Any]) -> None:
    """Warn once if a different function has this default name, as those from one factory do."""
    parts = made_of(function)
    if _first_with_name.setdefault(name, parts) not in (parts, None):
        _first_with_name[name] = None
        logger.warning(
            "Different functions have the default name %s, so they are one job, and one can be "
            "skipped as a copy of another. Give each its own name= or key=.",
            name,
        )


def made_of(function: Any) -> tuple[object, str]:
    """Where a function was written, and a digest of the values that it has captured."""
    function, values = inspect.unwrap(function), []
    if isinstance(function, partial):
        values += [*function.args, *function.keywords.values()]
        function = inspect.unwrap(function.func)
    if not (code := getattr(function, "__code__", None)):
        return None, ""
    values += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    values.append(getattr(function, "__self__", None))
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # it is assigned later
            continue
    # No other value's repr is called, since that of a QuerySet would query the database.
    plain = (str, bytes, int, float, type(None))
    captured = [each if type(each) in plain else id(each) for each in values]
    return (function.__module__, code.co_firstlineno), digest(ascii(captured))
