"""Jobs as Celery tasks: read a message's headers, and requeue or drop it when told to."""

import inspect
import logging
import random
from collections.abc import Callable
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from celery import Task, current_task
from celery.exceptions import Ignore, Reject, Retry
from celery.local import Proxy
from celery.signals import before_task_publish
from celery.utils.time import maybe_iso8601, maybe_make_aware

from django_distlock.jobs.decisions import NotRun, Outcome
from django_distlock.jobs.spec import Message, Trigger
from django_distlock.jobs.ticks import UTC

if TYPE_CHECKING:  # the decorator may import this module before Django has loaded the models
    from django_distlock.jobs.run import JobRun

logger = logging.getLogger("django_distlock")

FIRED_AT = "distlock_fired_at"
_REQUEUED = "distlock_requeued"
_FIRST_DELAY, _GROWTH, _LONGEST_DELAY = 0.5, 1.5, 15
_MAX_WRONG_NODE_REQUEUES = 160  # about a minute
_MAX_UNUSED_CLAIMS = 20
# Never give up publishing: the worker has the only copy of a message that it must requeue.
_UNTIL_THE_BROKER_RETURNS = {"max_retries": None, "interval_step": 0.5, "interval_max": 5}


class _Requeues(NamedTuple):
    """What the `distlock_requeued` header says about a message's earlier deliveries."""

    backoffs: int  # requeues for any reason but the wrong node
    wrong_nodes: int  # in a row
    unused_claims: tuple[str, ...]


def stamp_fired_at(headers: dict[str, Any] | None = None, **kwargs: object) -> None:
    """Note when a message is first sent, so that a wait in the queue cannot change its tick."""
    if headers is not None and FIRED_AT not in headers:
        headers[FIRED_AT] = headers.get("eta") or datetime.now(UTC).isoformat()


before_task_publish.connect(stamp_fired_at)


def is_task(candidate: object) -> bool:
    # Not isinstance(), which would make a lazy task finalize its app.
    return issubclass(type(candidate), (Task, Proxy))


def task_of(wrapper: Callable[..., Any]) -> Any:
    """The running task, if `wrapper` is its body. None if it is only a helper that a task calls."""
    task = current_task._get_current_object()
    if task is None or task.request.called_directly or task.request.get("distlock_entered"):
        return None
    if _function(inspect.unwrap(task.run, stop=lambda f: _function(f) is wrapper)) is not wrapper:
        return None
    task.request.distlock_entered = True  # the body may call itself
    return task


def run_task(task: Any, job_run: Callable[[Trigger], "JobRun"], body: Callable[[], Any]) -> Any:
    """Run a task's body as a job, and turn the outcome into what Celery expects."""
    ignored: list[Ignore] = []

    def body_that_may_replace_itself() -> Any:
        try:
            return body()
        except Ignore as ignore:  # replace() raises it on success, so an atomic job must commit
            ignored.append(ignore)

    trigger = _trigger(task)
    try:
        result = job_run(trigger).run(body_that_may_replace_itself)
    except NotRun as not_run:
        if not_run.decision.outcome is Outcome.REQUEUE:
            _requeue(task, trigger, not_run)
        raise Ignore from None  # Celery then stores no result, and calls no callback
    if ignored:
        raise ignored.pop()
    return result


def _trigger(task: Any) -> Trigger:
    request, headers = task.request, task.request.headers or {}
    # The header is missing if the sender does not have this app installed.
    fired_at = maybe_iso8601(headers.get(FIRED_AT) or request.eta) or datetime.now(UTC)
    fired_at = maybe_make_aware(fired_at).astimezone(UTC)
    requeues = _read_requeues(request)
    message = Message(
        replacements=request.replaced_task_nesting or 0,
        reruns_after_crash=bool(task.acks_late),
        was_requeued=requeues.backoffs > 0,
        may_try_another_node=requeues.wrong_nodes < _MAX_WRONG_NODE_REQUEUES,
        unused_claims=requeues.unused_claims,
        status_after=_status_after,
    )
    retries = request.retries or 0
    return Trigger(fired_at, str(request.id), retries, None if request.is_eager else message)


def _read_requeues(request: Any) -> _Requeues:
    header = (request.headers or {}).get(_REQUEUED) or {}
    if header.get("retries") != (request.retries or 0):  # a retry inherits it, but starts afresh
        header = {}
    claims = tuple(header.get("unused_claims", ()))
    return _Requeues(header.get("count", 0), header.get("detours", 0), claims)


def _status_after(error: BaseException) -> str | None:
    if isinstance(error, Retry):
        return "retried"
    # The broker may deliver the message again after these, as it does after a worker's death.
    if not isinstance(error, Exception) or (isinstance(error, Reject) and error.requeue):
        return "crashed"
    return None


def _requeue(task: Any, trigger: Trigger, not_run: NotRun) -> None:
    """Send the message again as it was. `retry()` would count that against `max_retries`."""
    before, wrong_node = _read_requeues(task.request), not_run.decision.wrong_node
    # On the wrong node, backing off would only give the right node fewer chances.
    steps = 0 if wrong_node else min(before.backoffs, 20)
    delay = min(_FIRST_DELAY * _GROWTH**steps, _LONGEST_DELAY) * random.uniform(0.5, 1)
    claims = [claim for claim in (*before.unused_claims, not_run.unused_claim) if claim]
    headers = {
        **(task.request.as_execution_options()["headers"] or {}),
        FIRED_AT: trigger.fired_at.isoformat(),
        _REQUEUED: {
            "retries": trigger.retries,
            "count": before.backoffs if wrong_node else before.backoffs + 1,
            "detours": before.wrong_nodes + 1 if wrong_node else 0,
            "unused_claims": claims[-_MAX_UNUSED_CLAIMS:],
        },
    }
    logger.info("Requeued %s[%s] for %.1f s: %s", task.name, trigger.task_id, delay, not_run)
    # Celery drops an expired message with no record, and overwrites its id's result with REVOKED.
    expiry = {"expires": None} if not_run.decision.never_expires else {}
    message = task.signature_from_request(countdown=delay, headers=headers, **expiry)
    try:
        message.apply_async(retry=True, retry_policy=_UNTIL_THE_BROKER_RETURNS)
    except Exception as error:
        if task.acks_late:
            raise Reject(error, requeue=True) from error
        raise


def _function(method: object) -> object:
    return getattr(method, "__func__", method)
