"""What a job's code and its caller tell each other, past any decorators in between."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import tzinfo
from typing import TYPE_CHECKING

from django.conf import settings
from django.utils.timezone import get_default_timezone

from django_distlock.db import orm
from django_distlock.jobs.spec import JobSpec, Trigger
from django_distlock.jobs.ticks import Cron, Every, local_start, zone_of

if TYPE_CHECKING:  # the decorator imports this module before Django has loaded the models
    from django_distlock.jobs.run import JobRun
    from django_distlock.models import Run

running: ContextVar["Run | None"] = ContextVar("distlock_run", default=None)
_expected: ContextVar["DirectCall | None"] = ContextVar("distlock_call", default=None)


def current_run() -> "Run | None":
    """The `Run` of the job that this code is running in, or None outside a job.

    Its `tick` is the start of the period that the run is for, in the schedule's own time zone. That
    stays right when the run is late, recovered or backfilled, which the clock does not. Threads
    that the job starts do not inherit it.

    Example:
        ::

            @single_instance(schedule="0 3 * * *", recover=2)
            def daily_report():
                write_report(day=current_run().tick.date())
    """
    return running.get()


def tick_zone(ticks: Every | Cron) -> tzinfo:
    """The zone in which a job sees its ticks. Without USE_TZ, a duration's are naive and local."""
    default = get_default_timezone()
    return zone_of(ticks, default) if settings.USE_TZ or isinstance(ticks, Cron) else default


def localise_tick(run: "Run", spec: JobSpec) -> None:
    """Put the tick in its schedule's zone, once `run` is stored and before the project sees it."""
    ticks, default = spec.once_per, get_default_timezone()
    # A naive time is in TIME_ZONE, so only a line that names another zone needs an aware one.
    if run.tick and ticks and (settings.USE_TZ or tick_zone(ticks) != default):
        run.tick = local_start(ticks, orm.loaded(run.tick), default)


@dataclass
class DirectCall:
    """A call that a scheduler or an operator makes, with a trigger of their own."""

    spec: JobSpec
    trigger: Trigger
    job_run: "JobRun | None" = None  # set once the call has reached `@single_instance`


@contextmanager
def expecting(call: DirectCall) -> Iterator[None]:
    """Give `call`'s trigger to the next call of its job inside this block."""
    token = _expected.set(call)
    try:
        yield
    finally:
        _expected.reset(token)


def expected_call(spec: JobSpec) -> DirectCall | None:
    """The call of this job that `expecting` has announced, unless it has begun."""
    call = _expected.get()
    return call if call and call.spec is spec and call.job_run is None else None
