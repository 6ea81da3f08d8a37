"""Runs that an operator asks for: `distlock run`, and the admin's "Run now"."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from uuid import uuid4

from django.utils import timezone

from django_distlock import conf
from django_distlock.db import orm
from django_distlock.jobs import registry
from django_distlock.jobs.arguments import supplied_by_its_queue
from django_distlock.jobs.registry import DeclaredJob
from django_distlock.jobs.spec import matches_node
from django_distlock.jobs.ticks import to_micros
from django_distlock.jobs.triggers import Trigger
from django_distlock.models import Event, Job, Kind, SchedulerRow
from django_distlock.operations.actions import log_event, new_event
from django_distlock.operations.declared import Declaration
from django_distlock.operations.jobs import find_job, match_name
from django_distlock.runs import calls, ledger, steps
from django_distlock.utils.text import describe, digest, local_time

_REQUESTED = "on request, by a scheduler or a beat"
_LIFE = timedelta(hours=1)
_DOUBLE_CLICK = timedelta(seconds=5)  # a quick job may have ended before the second click
_UNDECLARED = "A cron line is not declared in code: run its `run_locked` command instead."


def find_declared(typed: str) -> DeclaredJob:
    """The job of this process that an operator typed. Raises LookupError."""
    failures, declared = registry.autodiscover(), registry.declared_jobs()
    if name := match_name(typed, declared):
        return declared[name]
    try:
        name = find_job(typed).name
        problem = f"{name} is known, but this process has not imported its code. {_UNDECLARED}"
    except LookupError as error:
        problem = str(error)
    causes = (f"Cannot import {module}: {describe(error)}" for module, error in failures.items())
    raise LookupError(" ".join([problem, *causes]))


def check_needs_no_arguments(name: str, required: Sequence[str]) -> None:
    if required:
        raise ValueError(
            f"{name} needs arguments ({', '.join(required)}), which a run by hand cannot give."
        )


def begin(job: DeclaredJob, backfill: datetime | None, *, actor: str, reason: str) -> Trigger:
    """Record that an operator runs the job in this process, and return the trigger for the call.

    Args:
        backfill: An instant in the tick to run. None is for now.

    Raises:
        ValueError: The job is paused, or the reason is not valid text.
        LockUnavailable: The ledger did not answer.
    """
    spec, now = job.spec, ledger.now()
    event = new_event(Event.Kind.STARTED, spec.name, actor, reason)
    _check_not_paused(spec.name)
    event.detail, event.nonce = "in the foreground", uuid4().hex
    if backfill and spec.once_per:
        tick = spec.once_per.tick_at(backfill, timezone.get_default_timezone())
        event.detail += f", for the tick {local_time(tick.start)}"
    event.created_at = orm.stored(now)
    ledger.query(lambda using: orm.insert_once(using, event))
    log_event(event)
    return Trigger(
        backfill or now, f"by-hand-{uuid4()}", 0, Kind.BACKFILL if backfill else Kind.BY_HAND
    )


def check_can_request(name: str, declared: Declaration) -> None:
    """Raise ValueError unless a scheduler or a beat could start the job, now or once it is up."""
    if job := declared.code:
        supplied = supplied_by_its_queue(job)
        check_needs_no_arguments(name, job.required_arguments[len(supplied) :])
    elif not (declared.schedulers or declared.entry):
        raise ValueError(f"No live scheduler or beat has the code of {name}. {_UNDECLARED}")


def request(job: Job, declared: Declaration, *, actor: str, reason: str = "") -> Event | None:
    """Ask the sweep to run the job. Return None if that has already been asked for.

    Raises:
        ValueError: The job is paused or cannot be started, or the reason is not valid text.
        LockUnavailable: The ledger did not answer. The request may have been stored.
    """
    name, now = job.name, ledger.now()
    event = new_event(Event.Kind.STARTED, name, actor, reason)
    check_can_request(name, declared)
    _check_not_paused(name)
    last = _last_request(name)
    if (last and now < orm.loaded(last.created_at) + _DOUBLE_CLICK) or _is_open(last, now):
        return None
    event.detail, event.created_at = _REQUESTED, orm.stored(now)
    # Requests that race have seen the same last one, so the unique nonce lets one through.
    task_id = f"by-hand-{uuid4()}"
    event.nonce, event.call_id = digest("request", name, last and last.pk), calls.id_of(task_id)
    if not ledger.query(lambda using: orm.insert(using, event)):
        return None
    code = declared.code
    known = {"key": code.key, "recover": code.spec.recover} if code else {}
    due = steps.due(to_micros(now), to_micros(now + _LIFE))
    calls.add(Kind.BY_HAND, name, task_id, now, **known, **due)
    log_event(event)
    return event


def why_it_may_wait(job: Job, declared: Declaration) -> str:
    """Why nobody may take a request for the job now. Empty if somebody can."""
    if not declared.schedulers:
        return "No scheduler or beat that can start this job is alive."
    nodes = job.nodes or (declared.code.spec.nodes if declared.code else ())
    if any(
        each.kind == SchedulerRow.Kind.BEAT or matches_node(each.node, nodes)
        for each in declared.schedulers
    ):
        return ""
    return (
        "No scheduler is alive on the nodes that may run this job. Only a Celery task needs none."
    )


def _check_not_paused(name: str) -> None:
    if ledger.controls_of([name])[name].paused:
        raise ValueError(f"{name} is paused. Resume it first.")


def _last_request(name: str) -> Event | None:
    events = Event.objects.using(conf.ledger_database()).order_by("-pk")
    alike = events.filter(kind=Event.Kind.STARTED, subject=name, call_id__isnull=False)
    return next((each for each in alike if each.subject == name), None)  # MySQL ignores case


def _is_open(request: Event | None, now: datetime) -> bool:
    call = calls.find(request.call_id) if request and request.call_id else None
    return bool(call and call.is_open and (call.expires_at or 0) > to_micros(now))
