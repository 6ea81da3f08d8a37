"""Points at which a job stops and waits, so that the demo kills it there and nowhere else.

The demo sets a breakpoint by creating a file. The one process that manages to rename it stops.
In the same way, it makes one report fail.
"""

import os
import time
from pathlib import Path
from typing import Any

from django.conf import settings
from django.db.models.signals import post_save, pre_save

from django_distlock import current_run, signals
from django_distlock.models import Run
from shop.models import Event, Report

WARM_UP_STARTED = "warm-up-started"  # it holds the lock, and has used its tick
SEAT_TAKEN = "seat-taken"  # the seat is off the count, but not yet on the order
MAIL_DOWN = "mail-down"  # the next report raises
_PATIENCE = 60  # after that, the demo itself must have died


def connect() -> None:
    signals.run_started.connect(_on_run_started)
    post_save.connect(_on_event_saved, sender=Event)
    pre_save.connect(_fail_if_mail_is_down, sender=Report)


def set_at(point: str) -> None:
    Path(settings.STATE_DIR, point).touch()


def stopped_at(point: str) -> Run | None:
    """The run that has stopped there, once one has."""
    for file in Path(settings.STATE_DIR).glob(f"{point}.*"):
        return Run.objects.get(pk=file.suffix[1:])
    return None


def _on_run_started(run: Run, **kwargs: Any) -> None:
    if run.job == "shop.tasks.warm_cache" and _leaves_time_to_recover(run):
        _stop_if_set(WARM_UP_STARTED, run)


def _leaves_time_to_recover(run: Run) -> bool:
    """A tick that waited for the workers to start could be replaced before it was recovered."""
    assert run.tick
    return (run.started_at - run.tick).total_seconds() < settings.WARM_UP_SECONDS / 2


def _on_event_saved(**kwargs: Any) -> None:
    if run := current_run():
        _stop_if_set(SEAT_TAKEN, run)


def _fail_if_mail_is_down(**kwargs: Any) -> None:
    try:
        Path(settings.STATE_DIR, MAIL_DOWN).unlink()
    except FileNotFoundError:
        return
    raise ConnectionError("The mail service did not answer.")


def _stop_if_set(point: str, run: Run) -> None:
    file = Path(settings.STATE_DIR, point)
    try:
        os.rename(file, f"{file}.{run.pk}")
    except FileNotFoundError:
        return
    time.sleep(_PATIENCE)
