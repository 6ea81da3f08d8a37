"""Runs that an operator asks for: `distlock run`, and the admin's "Run now"."""

from contextlib import suppress
from datetime import datetime, timedelta
from uuid import uuid4

from django.utils import timezone

from django_distlock import conf
from django_distlock.db import orm
from django_distlock.jobs import registry
from django_distlock.jobs.arguments import Arguments, misfit, needs
from django_distlock.jobs.registry import DeclaredJob
from django_distlock.jobs.ticks import Tick, to_micros
from django_distlock.jobs.triggers import Trigger
from django_distlock.models import Event, Job, Kind
from django_distlock.operations.actions import log_event, new_event, store_event
from django_distlock.operations.declared import Declaration
from django_distlock.operations.jobs import find_job, match_name
from django_distlock.runs import calls, ledger, record, steps
from django_distlock.utils.text import describe, digest, local_time

_LIFE = timedelta(hours=1)
UNDECLARED = "A cron line is not declared in code: run its `run_locked` command instead."


def find_declared(typed: str) -> DeclaredJob:
    """The job of this process that an operator typed. Raises LookupError."""
    failures, declared = registry.autodiscover(), registry.declared_jobs()
    if name := match_name(typed, declared):
        return declared[name]
    try:
        name = find_job(typed).name
        problem = f"{name} is known, but this process has not imported its code. {UNDECLARED}"
    except LookupError as error:
        problem = str(error)
    causes = (f"Cannot import {module}: {describe(error)}" for module, error in failures.items())
    raise LookupError(" ".join([problem, *causes]))


def arguments_for(job: DeclaredJob, args: object, kwargs: object) -> Arguments:
    """Raises TypeError or ValueError."""
    given = Arguments.parse(args, kwargs)
    if not given.to_json() and (required := needs(job)):
        name = job.spec.name
        raise ValueError(
            f"{name} needs arguments ({', '.join(required)}). Give --args or --kwargs."
        )
    if given.to_json() and (problem := misfit(job, given.shape)):
        raise ValueError(problem)
    return given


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
    check_not_paused(spec.name)
    event.detail = "in the foreground"
    if backfill and spec.once_per:
        tick = spec.once_per.tick_at(backfill, timezone.get_default_timezone())
        event.detail += f", for the tick {local_time(tick.start)}"
    store_event(event)
    return Trigger(
        backfill or now, f"by-hand-{uuid4()}", 0, Kind.BACKFILL if backfill else Kind.BY_HAND
    )


def check_can_request(name: str, declared: Declaration) -> None:
    """Raise ValueError unless a scheduler or a beat could start the job, now or once it is up."""
    if not (declared.code or declared.schedulers or declared.entry):
        raise ValueError(f"No live scheduler or beat has the code of {name}. {UNDECLARED}")
    if required := declared.needs(name):
        raise ValueError(
            f"{name} needs arguments ({', '.join(required)}), which Run now cannot give. "
            "Use `distlock run` with --args."
        )


def request(
    job: Job, declared: Declaration, after: int, *, actor: str, reason: str = ""
) -> Event | None:
    """Ask the sweep to run the job. Return None if that has already been asked for.

    Args:
        after: What `last_request_id` was as the form was shown, so that a double click is one run.

    Raises:
        ValueError: The job is paused or cannot be started, or the reason is not valid text.
        LockUnavailable: The ledger did not answer. The request may have been stored.
    """
    name, now = job.name, ledger.now()
    event = new_event(Event.Kind.REQUESTED, name, actor, reason)
    check_can_request(name, declared)
    check_not_paused(name)
    last = _last_request(name)
    if (last and last.pk != after) or _is_open(last, now):
        return None
    event.detail, event.created_at = "to run now", orm.stored(now)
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


def free_tick(job: DeclaredJob) -> Tick | None:
    """The tick that a run by hand would take now, so that its regular call would be skipped."""
    if not (ticks := job.spec.once_per):
        return None
    tick, key = ticks.tick_at(ledger.now(), timezone.get_default_timezone()), job.key
    with suppress(Exception):  # its run would record that
        key = Arguments().key_for(job)
    return None if record.find_tick(digest(job.spec.name, key, tick.start.isoformat())) else tick


def check_not_paused(name: str) -> None:
    if ledger.controls_of([name])[name].paused:
        raise ValueError(f"{name} is paused. Resume it first.")


def last_request_id(name: str) -> int:
    return last.pk if (last := _last_request(name)) else 0


def _last_request(name: str) -> Event | None:
    events = Event.objects.using(conf.ledger_database()).order_by("-pk")
    alike = events.filter(kind=Event.Kind.REQUESTED, subject=name, call_id__isnull=False)
    return next((each for each in alike[:20] if each.subject == name), None)  # MySQL ignores case


def _is_open(request: Event | None, now: datetime) -> bool:
    call = calls.find(request.call_id) if request and request.call_id else None
    return bool(call and call.is_open and (call.expires_at or 0) > to_micros(now))
