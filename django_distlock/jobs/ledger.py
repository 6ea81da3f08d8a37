"""The ledger's reads and writes. They raise LockUnavailable, and outlive the caller's rollback."""

import time
from collections.abc import Callable
from datetime import datetime
from typing import Any, NamedTuple, TypeVar

from django.core.signals import setting_changed
from django.db.models import QuerySet
from django.db.models.signals import post_migrate, post_save

from django_distlock import conf
from django_distlock.db import testcases
from django_distlock.db.orm import insert, stored
from django_distlock.db.private import private_database
from django_distlock.db.sql import server_time
from django_distlock.jobs.nodes import node_patterns
from django_distlock.jobs.spec import JobSpec
from django_distlock.jobs.ticks import UTC
from django_distlock.models import Job, Run
from django_distlock.utils.clock import monotonic

T = TypeVar("T")

_CONTROLS_TTL = 0.75  # so that a change applies within a second
_CLOCK_TTL = 10.0


class Controls(NamedTuple):
    paused: bool = False
    nodes: tuple[str, ...] = ()


_controls: dict[str, tuple[float, Controls]] = {}
_clock: dict[str, tuple[float, float]] = {}


def query(work: Callable[[str], T]) -> T:
    return private_database(conf.ledger_database()).query(work)


def run(work: Callable[..., T], *args: object) -> T:
    """Call `work(connection, *args)`."""
    return private_database(conf.ledger_database()).run(lambda connection: work(connection, *args))


def runs(work: Callable[[QuerySet[Run]], T]) -> T:
    return query(lambda using: work(Run.objects.using(using)))


def now() -> datetime:
    """The time on the ledger's clock, which all nodes share."""
    alias = conf.ledger_database()
    if testcases.current_test(alias):
        return datetime.fromtimestamp(time.time(), UTC)  # so that a test can travel in time
    asked, offset = _clock.get(alias, (-_CLOCK_TTL, 0))
    if monotonic() >= asked + _CLOCK_TTL:
        asked = monotonic()
        offset = private_database(alias).run(server_time) - monotonic()
        if monotonic() - asked < 0.25:  # a slow reply is a poor reading
            _clock[alias] = asked, offset
    return datetime.fromtimestamp(monotonic() + offset, UTC)


def controls(spec: JobSpec) -> Controls:
    asked, known = _controls.get(spec.name, (-_CONTROLS_TTL, Controls()))
    if monotonic() >= asked + _CONTROLS_TTL:
        asked = monotonic()
        known = query(lambda using: _read_controls(using, spec))
        if not testcases.current_test(conf.ledger_database()):
            _controls[spec.name] = asked, known
    return known


def last_known_controls(job: str) -> Controls:
    return _controls.get(job, (0, Controls()))[1]


def _read_controls(using: str, spec: JobSpec) -> Controls:
    rows, once_per = Job.objects.using(using).filter(name=spec.name), str(spec.once_per or "")
    row = rows.values_list("paused", "nodes", "once_per").first()
    if row is None:
        insert(using, Job(name=spec.name, once_per=once_per))
        return Controls()
    # Once in a process, or two versions of the code would take turns through a deploy.
    if row[2] != once_per and spec.name not in _controls:
        rows.update(once_per=once_per)
    return Controls(row[0], node_patterns(row[1] or ()))


def mark_crashed(ids: list[int]) -> None:
    finished_at = stored(now())
    runs(
        lambda rows: rows.filter(pk__in=ids, status=Run.Status.RUNNING).update(
            status=Run.Status.CRASHED,
            reason="Its lock passed on before it recorded an end.",
            finished_at=finished_at,
            running_under=None,
        )
    )


def _forget(**kwargs: Any) -> None:
    _controls.clear()
    _clock.clear()


setting_changed.connect(_forget)
post_migrate.connect(_forget)  # also sent when a test flushes the database
post_save.connect(_forget, sender=Job)
