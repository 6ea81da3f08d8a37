"""Schedules as data. This module imports before Django has loaded the models."""

from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, tzinfo
from typing import TYPE_CHECKING, Any

from django_distlock.utils.durations import Duration

if TYPE_CHECKING:
    from django_distlock.models import Schedule


def add_schedule(
    name: str,
    job: Callable[..., Any] | str | Any,
    when: Duration | datetime,
    *,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    timezone: str | tzinfo | None = None,
) -> "Schedule":
    """Store a schedule, or replace the one of that name. A scheduler or a beat then fires it.

    It commits or rolls back with the caller's transaction. If that is on another database than
    ``DISTLOCK_DATABASE``, the schedule is stored at its commit. Giving the same values again
    changes nothing. A schedule that has been switched off stays off.

    Args:
        name: Up to 255 characters, such as ``"report:42"``.
        job: A function or a task that has ``@single_instance``, or a job's name. It must have no
            ``schedule`` or ``once_per`` of its own.
        when: A cron line, a duration, or an aware ``datetime`` for one call. A time in the past is
            due at once, unless it is older than ``DISTLOCK_RETENTION``.
        args: The job's positional arguments. With ``kwargs``, they are up to 1 MB of JSON.
        kwargs: Its keyword arguments.
        timezone: The zone of the cron line, and of ``current_run().tick``. The default is
            ``TIME_ZONE``.

    Returns:
        The ``Schedule``.

    Raises:
        TypeError: ``job`` is not a job, or the arguments are not JSON.
        ValueError: The job or the zone is unknown, ``when`` is naive or never due, or the arguments
            are too large or do not fit the job.

    Example:
        Send a report at 08:00 in the customer's zone, and end a trial once::

            add_schedule(f"report:{c.pk}", report, "0 8 * * *", args=[c.pk], timezone=c.timezone)
            add_schedule(f"trial:{c.pk}", end_trial, c.trial_ends, args=[c.pk])
    """
    from django_distlock.operations import schedules

    return schedules.add(name=name, job=job, when=when, args=args, kwargs=kwargs, timezone=timezone)


def remove_schedule(name: str) -> bool:
    """Remove a schedule, and any call of it that has not started. Return whether it existed.

    Like ``add_schedule``, it commits or rolls back with the caller's transaction.

    Example:
        ::

            remove_schedule(f"report:{customer.pk}")
    """
    from django_distlock.operations import schedules

    return schedules.remove(name)
