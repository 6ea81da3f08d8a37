"""The jobs that this process has declared."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

from django.apps import apps
from django.utils.module_loading import module_has_submodule

from django_distlock.jobs.spec import JobSpec


@dataclass(frozen=True)
class DeclaredJob:
    """A job's options, and the decorated function that runs it under its lock."""

    spec: JobSpec
    function: Callable[..., Any]


# Not by name: a short-lived job would take the place of its namesake, and then vanish.
_declared: WeakValueDictionary[int, DeclaredJob] = WeakValueDictionary()
_numbers = count()


def register(declared: DeclaredJob) -> None:
    """List a job for as long as its function lives. Views and loops may declare many."""
    vars(declared.function)["_distlock_job"] = declared  # the only strong reference
    _declared[next(_numbers)] = declared


def declared_jobs() -> dict[str, DeclaredJob]:
    """The jobs by name. Of several with one name, the last that was declared."""
    # valuerefs() copies in one step, so another thread may register a job meanwhile.
    jobs = (reference() for reference in _declared.valuerefs())
    return {job.spec.name: job for job in jobs if job}


def autodiscover() -> dict[str, Exception]:
    """Import each installed app's `tasks` module. Return the errors, by module, to be reported.

    One app's module must not hide the others' jobs. It may need a queue that the project does not
    use, or a table that `migrate` has yet to create.
    """
    errors = {}
    for app in apps.get_app_configs():
        if module_has_submodule(app.module, "tasks"):
            try:
                import_module(f"{app.name}.tasks")
            except Exception as error:
                errors[f"{app.name}.tasks"] = error
    return errors
