"""What an operator can change. Each change leaves an Event, and a line in the log."""

import logging
import os

from django.db import transaction

from django_distlock import conf
from django_distlock.backends import get_backend
from django_distlock.db import compat, orm
from django_distlock.errors import LockUnavailable
from django_distlock.jobs import ledger
from django_distlock.jobs.spec import node_patterns
from django_distlock.models import Event, Job
from django_distlock.utils.text import checked_name, scrub

logger = logging.getLogger("django_distlock")

LONGEST_REASON = 1000


def force_release(alias: str, name: str, claim_id: str, *, actor: str, reason: str) -> Event | None:
    """Revoke one claim on a lock. Return the event, or None if that claim no longer holds it.

    A ledger that is down must not keep a lock stuck. The event is then logged, and left unsaved.

    Raises:
        ValueError: The reason is empty or is not valid text.
        LockUnavailable: The backend did not answer. The claim may have been revoked.
    """
    if not reason.strip():
        raise ValueError("A forced release needs a reason.")
    event, backend = new_event(Event.Kind.RELEASED, name, actor, reason), get_backend(alias)
    holders = [lock.holder for lock in backend.inspect(name) if lock.claim_id == claim_id]
    if not holders:
        return None
    event.detail = f"from {holders[0]}, on the alias {alias!r}"
    try:
        if not backend.revoke(name, claim_id):
            return None
    except LockUnavailable as error:
        event.detail += f"; unconfirmed: {error}"  # only the reply may have been lost
        _store_or_log(event)
        raise
    _store_or_log(event)
    return event


def pause(job: Job, *, actor: str, reason: str = "") -> Event:
    """Make every node skip the job's calls. A run in progress goes on."""
    return _change(job, "paused", True, new_event(Event.Kind.PAUSED, job.name, actor, reason))


def resume(job: Job, *, actor: str, reason: str = "") -> Event:
    """Let a paused job run again."""
    return _change(job, "paused", False, new_event(Event.Kind.RESUMED, job.name, actor, reason))


def pin(job: Job, nodes: object, *, actor: str, reason: str = "") -> Event:
    """Run the job only on these nodes. With none, its decorator's `nodes` applies again."""
    patterns, event = node_patterns(nodes), new_event(Event.Kind.PINNED, job.name, actor, reason)
    event.detail = f"to {', '.join(patterns)}" if patterns else "to no node: unpinned"
    return _change(job, "nodes", list(patterns), event)


def new_event(kind: str, subject: str, actor: str, reason: str) -> Event:
    reason = reason.strip() and scrub(checked_name(reason.strip(), "A reason", LONGEST_REASON))
    return Event(kind=kind, subject=subject, actor=actor, reason=reason)


def _change(job: Job, field: str, value: object, event: Event) -> Event:
    using = conf.ledger_database()
    event.created_at = orm.stored(ledger.now())
    setattr(job, field, value)
    with transaction.atomic(using):
        event.save(using=using)
        # `prune` may have removed the row of a job that has no runs.
        Job.objects.using(using).update_or_create(name=job.name, defaults={field: value})
    log_event(event)
    return event


def _store_or_log(event: Event) -> None:
    log_event(event)
    event.nonce = os.urandom(16).hex()
    try:
        event.created_at = orm.stored(ledger.now())
        ledger.query(lambda using: orm.insert_once(using, event))
        compat.set_database(event, conf.ledger_database())
    except LockUnavailable as error:
        logger.warning("The ledger misses the release of %r: %s", event.subject, error)


def log_event(event: Event) -> None:
    line = "%r was %s by %r %r. Reason: %r"
    logger.warning(line, event.subject, event.kind, event.actor, event.detail, event.reason)
