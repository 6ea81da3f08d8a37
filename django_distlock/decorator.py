"""@single_instance."""

import inspect
import sys
from collections.abc import Callable, Coroutine, Iterable
from datetime import datetime
from functools import partial, wraps
from importlib import import_module
from typing import Any, ParamSpec, Protocol, TypeVar, overload

from asgiref.sync import iscoroutinefunction

from django_distlock.jobs.keys import Key
from django_distlock.jobs.outcomes import Skipped
from django_distlock.jobs.spec import JobSpec, Trigger
from django_distlock.jobs.ticks import UTC
from django_distlock.locks.terms import LockOptions
from django_distlock.utils.durations import Duration

P = ParamSpec("P")
R = TypeVar("R")


class _Decorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[P, Coroutine[Any, Any, R]], /
    ) -> Callable[P, Coroutine[Any, Any, R | None]]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Callable[P, R | None]: ...


@overload
def single_instance(
    function: Callable[P, Coroutine[Any, Any, R]], /
) -> Callable[P, Coroutine[Any, Any, R | None]]: ...


@overload
def single_instance(function: Callable[P, R], /) -> Callable[P, R | None]: ...


@overload
def single_instance(
    *,
    name: str | None = ...,
    key: str | Callable[..., object] | None = ...,
    wait: Duration | None = ...,
    on_busy: str | None = ...,
    once_per: Duration | None = ...,
    min_interval: Duration | None = ...,
    atomic: bool = ...,
    nodes: Iterable[str] | None = ...,
    audit: bool = ...,
    lease: Duration | None = ...,
    max_hold: Duration | None = ...,
    backend: str = ...,
) -> _Decorator: ...


def single_instance(
    function: Any = None,
    /,
    *,
    name: str | None = None,
    key: str | Callable[..., object] | None = None,
    wait: Duration | None = 0,
    on_busy: str | None = None,
    once_per: Duration | None = None,
    min_interval: Duration | None = None,
    atomic: bool = False,
    nodes: Iterable[str] | None = None,
    audit: bool = True,
    lease: Duration | None = None,
    max_hold: Duration | None = None,
    backend: str = "default",
) -> Any:
    """Run the function on one node at a time. A call that is skipped returns None."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        _check_target(function)
        spec = JobSpec.parse(
            _dotted_path(function) if name is None else name,
            LockOptions.parse(wait, lease, max_hold, backend),
            on_busy="skip" if on_busy is None else on_busy,
            once_per=once_per,
            min_interval=min_interval,
            atomic=atomic,
            audit=audit,
            nodes=nodes,
        )
        signature = inspect.signature(function)
        literal_name = spec.name.replace("{", "{{").replace("}", "}}")
        key_of = Key(literal_name if key is None else key, signature)
        if on_busy is None and key_of.constant is None:
            raise TypeError(
                f"The key of {spec.name} depends on its arguments, so a skipped call would drop "
                "work. Choose on_busy='raise', 'requeue', 'coalesce' or 'skip'."
            )
        wrapper: Any = wraps(function)(_wrap(function, spec, key_of))
        wrapper.__signature__ = signature  # Celery checks a task's arguments against it
        return wrapper  # type: ignore[no-any-return]

    return decorate if function is None else decorate(function)


def _wrap(function: Callable[..., Any], spec: JobSpec, key_of: Key) -> Callable[..., Any]:
    # The pipeline is imported late, since it needs the models and this module loads before them.
    async def async_wrapper(*args: Any, **kwargs: Any) -> Any:
        from django_distlock.jobs.pipeline import arun_job

        key, trigger = key_of(args, kwargs), Trigger(datetime.now(UTC))
        result = await arun_job(spec, key, trigger, lambda: function(*args, **kwargs))
        return None if isinstance(result, Skipped) else result

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        from django_distlock.jobs.pipeline import run_job

        celery = _celery_glue()
        task = celery and celery.task_of(wrapper)
        run, body = partial(run_job, spec, key_of(args, kwargs)), partial(function, *args, **kwargs)
        result = celery.run_task(task, run, body) if task else run(Trigger(datetime.now(UTC)), body)
        return None if isinstance(result, Skipped) else result

    if not _is_async(function):
        return wrapper
    if spec.atomic:
        raise TypeError("atomic=True is not for async functions: Django has no async transactions.")
    return async_wrapper


def _is_async(function: Any) -> bool:
    return iscoroutinefunction(function) or iscoroutinefunction(type(function).__call__)


def _celery_glue() -> Any:
    return "celery" in sys.modules and import_module("django_distlock.celery")


def _check_target(function: object) -> None:
    celery = _celery_glue()
    if (celery and celery.is_task(function)) or hasattr(type(function), "enqueue"):
        raise TypeError(
            "Put @single_instance below @shared_task or @task, next to the function. "
            "Above it, workers would run the task without the lock."
        )
    if isinstance(function, (staticmethod, classmethod, property)):
        raise TypeError(f"Put @single_instance below @{type(function).__name__}.")
    if not callable(function) or inspect.isclass(function):
        raise TypeError(
            f"@single_instance decorates a function, not {function!r}. "
            "Its options are keywords, such as name=... or key=..."
        )
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError("A generator runs after its call returns: use `with Lock(...)` inside it.")


def _dotted_path(function: Callable[..., Any]) -> str:
    if not hasattr(function, "__qualname__"):
        raise TypeError(f"{function!r} has no name of its own: pass name=...")
    return f"{function.__module__}.{function.__qualname__}"
