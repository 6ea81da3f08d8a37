"""Celery glue: when a message fired, and what a job's outcomes mean to a worker."""

import inspect
import logging
import random
from collections.abc import Callable
from datetime import datetime
from typing import Any

from celery import Task, current_task
from celery.exceptions import Ignore, Reject, Retry
from celery.local import Proxy
from celery.signals import before_task_publish
from celery.utils.time import maybe_iso8601, maybe_make_aware

from django_distlock.jobs.outcomes import Duplicate, PutOff, WrongNode
from django_distlock.jobs.spec import Delivery, Trigger
from django_distlock.jobs.ticks import UTC

logger = logging.getLogger("django_distlock")

FIRED_AT = "distlock_fired_at"
_REQUEUED = "distlock_requeued"
_FIRST_DELAY, _GROWTH, _LONGEST_DELAY = 0.5, 1.5, 15
# The worker has the only copy of a message that is to be requeued.
_UNTIL_THE_BROKER_RETURNS = {"max_retries": None, "interval_step": 0.5, "interval_max": 5}

Body = Callable[[], Any]


def stamp(headers: dict[str, Any] | None = None, **kwargs: object) -> None:
    if headers is not None and FIRED_AT not in headers:
        headers[FIRED_AT] = headers.get("eta") or datetime.now(UTC).isoformat()


before_task_publish.connect(stamp)


def is_task(candidate: object) -> bool:
    # Not isinstance(), which would make a lazy task finalize its app.
    return issubclass(type(candidate), (Task, Proxy))


def task_of(wrapper: Callable[..., Any]) -> Any:
    """The running task that this call is the body of, as opposed to a helper of; or None."""
    task = current_task._get_current_object()
    if task is None or task.request.called_directly or task.request.get("distlock_entered"):
        return None
    if _function(inspect.unwrap(task.run, stop=lambda f: _function(f) is wrapper)) is not wrapper:
        return None
    task.request.distlock_entered = True  # the body may call itself
    return task


def run_task(task: Any, run_job: Callable[[Trigger, Body], Any], body: Body) -> Any:
    ignored: list[Ignore] = []

    def body_that_may_replace_itself() -> Any:
        try:
            return body()
        except Ignore as ignore:  # a success, so an atomic job must commit
            ignored.append(ignore)

    trigger = _trigger(task)
    try:
        result = run_job(trigger, body_that_may_replace_itself)
    except Duplicate:
        raise Ignore from None
    except PutOff as put_off:
        _requeue(task, trigger, put_off)
        raise Ignore from None
    if ignored:
        raise ignored.pop()
    return result


def _trigger(task: Any) -> Trigger:
    request, headers = task.request, task.request.headers or {}
    # A sender without this app stamps nothing.
    fired_at = maybe_iso8601(headers.get(FIRED_AT) or request.eta) or datetime.now(UTC)
    retries, replacements = request.retries or 0, request.replaced_task_nesting or 0
    requeued = headers.get(_REQUEUED) or {}
    if requeued.get("retries") != retries:  # a retry inherits the headers
        requeued = {}
    delivery = Delivery(
        replacements,
        bool(task.acks_late),
        requeued.get("count", 0),
        requeued.get("detours", 0),
        tuple(requeued.get("unused_claims", ())),
        _status_of,
    )
    fired_at = maybe_make_aware(fired_at).astimezone(UTC)
    return Trigger(fired_at, str(request.id), retries, None if request.is_eager else delivery)


def _status_of(error: BaseException) -> str | None:
    if isinstance(error, Retry):
        return "retried"
    if not isinstance(error, Exception) or (isinstance(error, Reject) and error.requeue):
        return "crashed"
    return None


def _requeue(task: Any, trigger: Trigger, put_off: PutOff) -> None:
    """Send the message again as it was, which `retry()` would count against `max_retries`."""
    assert trigger.delivery
    count, claims = trigger.delivery.requeues, trigger.delivery.unused_claims
    detour = isinstance(put_off, WrongNode)
    # Backing off would only give the right node fewer chances.
    delay = min(_FIRST_DELAY * _GROWTH ** (0 if detour else min(count, 20)), _LONGEST_DELAY)
    delay *= random.uniform(0.5, 1)
    headers = task.request.as_execution_options()["headers"] or {}
    requeued = {
        "retries": trigger.retries,
        "count": count + (not detour),
        "detours": trigger.delivery.detours + 1 if detour else 0,
        "unused_claims": list(filter(None, (*claims, put_off.unused_claim)))[-20:],
    }
    headers = {**headers, FIRED_AT: trigger.fired_at.isoformat(), _REQUEUED: requeued}
    logger.info("Requeued %s[%s] for %.1f s: %s", task.name, trigger.task_id, delay, put_off)
    # A copy that expired would replace the real result with REVOKED.
    expiry = {"expires": None} if put_off.behind_itself else {}
    message = task.signature_from_request(countdown=delay, headers=headers, **expiry)
    try:
        message.apply_async(retry=True, retry_policy=_UNTIL_THE_BROKER_RETURNS)
    except Exception as error:
        if task.acks_late:
            raise Reject(error, requeue=True) from error
        raise


def _function(method: object) -> object:
    return getattr(method, "__func__", method)
