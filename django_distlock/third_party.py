"""DISTLOCK_JOBS: jobs made of tasks and commands that the project cannot edit.

Each entry goes through `@single_instance`. A command is declared at start-up, and a task when
Celery registers it (see celery/third_party.py). A mistake is kept with its entry, and not raised at
start-up, so that the system checks can report them all.
"""

import argparse
import io
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from importlib import import_module
from importlib.util import find_spec
from os import PathLike
from typing import Any

from django.conf import settings
from django.core.management import CommandError, call_command
from django.core.signals import setting_changed
from django.db import DatabaseError
from django.dispatch import receiver

from django_distlock import conf
from django_distlock.conf import SettingError
from django_distlock.db import compat
from django_distlock.decorator import single_instance
from django_distlock.job_entries import Entry
from django_distlock.jobs import registry
from django_distlock.jobs.wrappers import signature_of
from django_distlock.utils.text import checked_name, describe, suggestion

_OPTIONS = [
    name
    for name, parameter in signature_of(single_instance).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY and name != "name"
]
_KEYS = ("task", "command", *_OPTIONS)
_EXAMPLE = "For example: DISTLOCK_JOBS = {'sessions': {'command': 'clearsessions'}}."


_entries: list[Entry] = []


def install() -> None:
    """Read the setting, and declare its jobs in place of any earlier ones."""
    had_tasks = _has_tasks()
    for entry in _entries:
        if entry.job:
            registry.unregister(entry.job)
    _entries[:] = _parse(getattr(settings, "DISTLOCK_JOBS", None))
    if (_entries or had_tasks) and (celery := _celery_support()):
        celery.install({entry.task: entry for entry in reversed(_entries) if entry.task}, mistakes)


@receiver(setting_changed)
def _reinstall(setting: str, **kwargs: object) -> None:
    if setting == "DISTLOCK_JOBS":
        install()


def _has_tasks() -> bool:
    return any(entry.task for entry in _entries)


def for_run_locked(words: Sequence[str], options: dict[str, Any]) -> dict[str, Any]:
    """`run_locked`'s options, filled in from the first entry with exactly this command line."""
    entry = next((each for each in _entries if each.command == tuple(words) and each.job), None)
    if not (entry and entry.job) or options["name"] is not None or options["exec"]:
        return options
    backend = entry.job.spec.lock_options.backend
    # `run_locked` has one name for its job and its lock. If the entry has two, the lock's matters.
    taken: dict[str, Any] = {"name": entry.job.key or entry.name}
    taken["limit"] = entry.job.spec.limit
    options = options | {"has_keys": bool(entry.job.key and entry.job.spec.has_keys)}
    if taken["name"] == entry.name and not options["standby"]:  # a standby is never skipped
        taken["once_per"] = entry.options.get("schedule") or entry.options.get("once_per")
        taken["min_interval"] = entry.options.get("min_interval")
    filled = {key: value for key, value in taken.items() if options[key] is None}
    return options | filled | ({"backend": backend} if options["backend"] == "default" else {})


def mistakes(tasks: Mapping[str, Any]) -> Iterator[SettingError]:
    """What is wrong with the setting, given the registered Celery tasks. It loads each command."""
    decorated = {
        job.spec.name: job.function
        for job in registry.all_jobs()
        if getattr(job.function, "_distlock_entry", None) != job.spec.name
    }
    for entry in _entries:
        try:
            _check(entry, tasks)
        except SettingError as error:
            yield error
        else:
            if function := decorated.get(entry.name):
                problem = f"has the name of a job that {function.__module__} declares."
                yield entry.mistake("E013", problem, "Rename one. To share a lock, use 'key'.")


@contextmanager
def preview_of_tasks(*, wanted: bool) -> Iterator[Mapping[str, Any]]:
    """The Celery tasks by name, if they are wanted or an entry has one. No app is finalized."""
    if (wanted or _has_tasks()) and (celery := _celery_support()):
        with celery.preview() as tasks:
            yield tasks
    else:
        yield {}


def _discover() -> Mapping[str, Exception]:
    """For `registry.autodiscover`: declare the tasks' jobs, and drop commands that cannot run."""
    tasks = celery.load() if _has_tasks() and (celery := _celery_support()) else {}
    errors = {}
    for entry in _entries:
        try:
            _check(entry, tasks)
        except SettingError as error:
            errors[str(entry)] = error
            if entry.job:
                registry.unregister(entry.job)
                entry.job, entry.error = None, error
    return errors


def _check(entry: Entry, tasks: Mapping[str, Any]) -> None:
    if entry.error:
        raise SettingError(*entry.error.args)
    if entry.task:
        _celery_support().check(entry, tasks)
    elif not entry.is_checked:
        _check_command(entry)
        entry.is_checked = True


registry.finders.append(_discover)


def _celery_support() -> Any:
    return find_spec("celery") and import_module("django_distlock.celery.third_party")


def _parse(setting: object) -> Iterator[Entry]:
    if not isinstance(setting, Mapping):
        if setting is not None:
            yield Entry("", error=SettingError("E013", "DISTLOCK_JOBS is not a dict.", _EXAMPLE))
        return
    names: dict[str, Entry] = {}
    tasks: dict[str, Entry] = {}
    for name, typed in setting.items():
        entry = Entry(str(name).strip())
        try:
            _read(entry, name, typed)
            if (first := names.setdefault(entry.name.lower(), entry)) is not entry:
                problem = f"has the name of {first}, apart from case or spaces."
                raise entry.mistake("E013", problem, "Rename one of them.")
            if entry.task and (first := tasks.setdefault(entry.task, entry)) is not entry:
                raise entry.mistake("E013", f"has the same task as {first}.", "Keep one of them.")
            if entry.command:
                entry.job = entry.decorate(_body_of(entry.command))._distlock_job
            else:
                with conf.needs_extra("celery"):
                    import_module("celery")
        except SettingError as error:
            entry.error = error
        yield entry


def _read(entry: Entry, name: object, typed: object) -> None:
    """Fill `entry` in. Its task comes first, so that the task of a bad entry refuses to run."""
    if not isinstance(typed, Mapping):
        raise entry.mistake("E013", "is not a dict.", _EXAMPLE)
    values = {str(key).strip().lower(): value for key, value in typed.items()}
    task, command = values.get("task"), values.get("command")
    entry.task = task.strip() if isinstance(task, str) else ""
    try:
        checked_name(entry.name if isinstance(name, str) else name, "A job's name", 255)
    except ValueError as error:
        raise entry.mistake("E013", f"has a bad name. {error}", _EXAMPLE) from None
    if len(values) < len(typed):
        raise entry.mistake("E013", "has a key twice.", "Keys ignore case and spaces.")
    if "name" in values:
        raise entry.mistake("E013", "is named twice.", "Its key is its name, so remove 'name'.")
    if unknown := [key for key in values if key not in _KEYS]:
        problem = f"has an unknown key: {', '.join(map(repr, unknown))}."
        raise entry.mistake("E013", problem, suggestion(unknown[0], _KEYS, list_all=True))
    if (task is None) == (command is None):
        problem = "has neither 'task' nor" if task is None else "has both 'task' and"
        raise entry.mistake("E013", f"{problem} 'command'.", "Give one of the two.")
    if command is not None:
        entry.command = _words(entry, command)
    elif not entry.task:
        hint = "Give its name as text, such as 'celery.backend_cleanup'."
        raise entry.mistake("E013", "has a 'task' that is not a task's name.", hint)
    entry.options = {key: value for key, value in values.items() if key in _OPTIONS}


def _words(entry: Entry, command: object) -> tuple[str, ...]:
    hint = "Give a name or a list of words, such as ['dbbackup', '--clean']."
    try:
        words = shlex.split(command) if isinstance(command, str) else command
    except ValueError as error:
        raise entry.mistake("E013", f"has a bad 'command': {error}.", hint) from None
    if not (words and isinstance(words, (list, tuple))):
        raise entry.mistake("E013", "has a 'command' that is empty, or not a list.", hint)
    for word in words:
        if isinstance(word, bool) or not isinstance(word, (str, int, float, PathLike)):
            problem = f"has a {type(word).__name__} among the words of its 'command'."
            raise entry.mistake("E013", problem, hint)
    return (str(words[0]).strip(), *map(str, words[1:]))


def _body_of(words: Sequence[str]) -> Callable[[], None]:
    def run_command() -> None:
        try:
            call_command(*words)
        except SystemExit as error:  # a command's own way to succeed or fail, and no crash
            if error.code:
                raise CommandError(f"{words[0]} exited with {error.code!r}.") from error

    return run_command


def _check_command(entry: Entry) -> None:
    name, *arguments = entry.command
    if name not in (known := compat.command_names()):
        raise entry.mistake("E014", f"has an unknown command, {name!r}.", suggestion(name, known))
    hint = f"See: manage.py {name} --help"
    try:
        parser = compat.load_command(name).create_parser("manage.py", name)
        _open_no_files(parser)
        with redirect_stdout(io.StringIO()):
            parser.parse_args(arguments)
    except DatabaseError:  # it reads a table, and this check must not stop `migrate` creating it
        return
    except CommandError as error:
        problem = f"has bad arguments for {name}: {str(error).removeprefix('Error: ')}"
        raise entry.mistake("E014", problem, hint) from None
    except SystemExit:
        raise entry.mistake("E014", f"has arguments that end {name} at once.", hint) from None
    except Exception as error:
        raise entry.mistake("E014", f"cannot load {name}: {describe(error)}", hint) from None


def _open_no_files(parser: argparse.ArgumentParser) -> None:
    """Parsing a FileType argument opens the file, so a check would empty a command's output."""
    for action in parser._actions:  # argparse has no public list of them
        if isinstance(action.type, argparse.FileType):
            action.type = None
        for choice in action.choices.values() if isinstance(action.choices, dict) else ():
            if isinstance(choice, argparse.ArgumentParser):
                _open_no_files(choice)
