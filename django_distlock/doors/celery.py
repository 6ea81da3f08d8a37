"""Celery glue: when a message fired, and whether a call is a task's own body."""

import inspect
from collections.abc import Callable
from datetime import datetime
from typing import Any

from celery import Task, current_task
from celery.local import Proxy
from celery.signals import before_task_publish
from celery.utils.time import maybe_iso8601

from django_distlock.jobs.spec import Trigger
from django_distlock.jobs.ticks import UTC

FIRED_AT = "distlock_fired_at"


def stamp(headers: dict[str, Any] | None = None, **kwargs: object) -> None:
    if headers is not None and FIRED_AT not in headers:
        headers[FIRED_AT] = headers.get("eta") or datetime.now(UTC).isoformat()


before_task_publish.connect(stamp)


def is_task(candidate: object) -> bool:
    # Not isinstance(), which would make a lazy task finalize its app.
    return issubclass(type(candidate), (Task, Proxy))


def trigger_for(wrapper: Callable[..., Any]) -> Trigger | None:
    """The message that this call is the body of, if a worker is running one."""
    task = current_task._get_current_object()
    if task is None:
        return None
    request = task.request
    if request.called_directly or request.is_eager or request.get("distlock_entered"):
        return None
    if _function(inspect.unwrap(task.run, stop=lambda f: _function(f) is wrapper)) is not wrapper:
        return None
    request.distlock_entered = True  # the body may call itself
    # A sender without this app stamps nothing.
    fired_at = maybe_iso8601((request.headers or {}).get(FIRED_AT) or request.eta)
    return Trigger((fired_at or datetime.now(UTC)).astimezone(UTC), str(request.id))


def _function(method: object) -> object:
    return getattr(method, "__func__", method)
