"""Finding out that a program cannot start, before it can use up a tick."""

import os
import re
import shutil

from django.core.management.base import CommandError

from django_distlock.management.program.exits import NOT_EXECUTABLE, NOT_FOUND

_SHEBANG = re.compile(rb"#![ \t]*([^ \t\n]+)[ \t]*([^\n]*)")


def check_program(name: str) -> None:
    try:
        with open(_find(name, repr(name)), "rb") as file:
            head = file.read(256)
    except OSError:  # a binary can be run without being readable
        return
    if shebang := _SHEBANG.match(head):
        interpreter, argument = (os.fsdecode(part).rstrip(" \t") for part in shebang.groups())
        _find(os.path.join(".", interpreter), f"The interpreter {interpreter!r} of {name!r}")
        if os.path.basename(interpreter) == "env" and re.fullmatch(r"\w[\w.-]*\r?", argument):
            _find(argument, f"The interpreter {argument!r} of {name!r}")
    elif b"\0" not in head:
        message = f"{name!r} is not a binary, and has no #! line."
        raise CommandError(message, returncode=NOT_EXECUTABLE)


def _find(name: str, what: str) -> str:
    if path := shutil.which(name):
        return path
    if os.path.exists(name) if os.sep in name else shutil.which(name, os.F_OK):
        raise CommandError(f"{what} is not executable.", returncode=NOT_EXECUTABLE)
    raise CommandError(f"{what} was not found.", returncode=NOT_FOUND)
