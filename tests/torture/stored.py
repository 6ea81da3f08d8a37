"""Stored schedules: the job that children run for them, and the edits that the sellers make."""

import random
import time
import traceback
import uuid
from contextlib import suppress
from datetime import timedelta

from django.conf import settings
from django.db import Error, connections, transaction

from django_distlock import LockError, add_schedule, current_run, remove_schedule, single_instance
from django_distlock.runs import ledger
from tests.support.app.models import Counter

from .notes import BUDGET, CUSTOMER, RETRIES, STORED_JOBS, Mishap, noting_body, stay_alive, this

OPTIONS = {"key": "{schedule}", "on_busy": "requeue", "atomic": True, "recover": BUDGET}
OPTIONS |= {"retries": RETRIES, "retry_delay": 0.2}
_PERIODS = (3, 4)


@single_instance(name="statement", **OPTIONS)
def statement(schedule, edit):
    write_for_call(edit)


def write_for_call(edit):
    """`edit` is the id of the edit that stored these arguments."""
    run = current_run()
    with noting_body(run.task_id) as claim:
        this.history.note("called", claim=claim, edit=edit)
        stay_alive(claim, 0.1)
        Counter.objects.create(name=f"{run.job} {claim}")
        if random.random() < 0.35:
            raise Mishap


def edit_until_stopped(dice):
    """Each seller has two schedules that it keeps changing, and adds one-offs that it leaves."""
    ours = [f"{CUSTOMER}{settings.DISTLOCK_NODE}:{number}" for number in range(2)]
    while not this.stop:
        time.sleep(0.1)
        if dice.random() > 0.04:
            continue
        name = dice.choice([*ours, f"{CUSTOMER}{uuid.uuid4().hex[:12]}"])
        kind = dice.choice(["every"] * 3 + ["once", "remove"]) if name in ours else "once"
        # Fewer for the workers, whose backlog would hold up the other tasks.
        job = None if kind == "remove" else dice.choices(STORED_JOBS, [2, 1])[0]
        period = dice.choice(_PERIODS) if kind == "every" else None
        try:
            # Not this seller's clock, which may be wrong. Some are in the past.
            when = ledger.now() + timedelta(seconds=dice.uniform(-1, 3)) if kind == "once" else None
            with suppress(Mishap):
                edit(name, job, period, when, rolls_back=dice.random() < 0.25)
        except (Error, LockError):
            connections.close_all()
        except Exception:
            this.history.note("error", trace=traceback.format_exc())
    connections.close_all()


def edit(name, job=None, period=None, when=None, rolls_back=False):
    """With no job, remove it. A row tells the checker whether the edit committed."""
    me = uuid.uuid4().hex[:12]
    with transaction.atomic():
        # So that the notes are in the order of the commits, even of a killed seller's last one.
        Counter.objects.select_for_update().get_or_create(name=name)
        facts = {"name": name, "job": job, "period": period, "due": when and when.timestamp()}
        this.history.note("edit", id=me, **facts)
        if job:
            add_schedule(name, job, period or when, args=[name], kwargs={"edit": me})
        else:
            remove_schedule(name)
        Counter.objects.create(name=f"edit {me}")
        time.sleep(0.02)  # in which a scheduler may look at the row
        if rolls_back:
            raise Mishap
    this.history.note("edited", id=me)


def remove_all(names):
    for name in names:
        edit(name)
    connections.close_all()
