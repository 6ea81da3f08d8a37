"""A task's failed keys, and running them again. The test is the scheduler and the worker."""

from contextlib import suppress
from datetime import timedelta

import pytest

from django_distlock import add_schedule, current_run
from django_distlock.celery.starter import QueueStarter
from django_distlock.models import Failure
from django_distlock.operations import reruns
from django_distlock.runs import ledger

from .delivery import deliver
from .test_calls import declare, events, statuses, sweep  # noqa: F401
from .test_retries import fire_stored

# ruff: noqa: F811
pytestmark = [pytest.mark.stores("sqlite"), pytest.mark.usefixtures("store")]


def test_a_rerun_is_sent_with_its_tick_and_its_schedules_arguments(app, declare):
    seen, tick = [], ledger.now().replace(microsecond=0) - timedelta(days=1)

    def body(self, customer):
        seen.append((customer, current_run().tick))
        if len(seen) < 3:
            raise OSError

    task = declare(body, {"bind": True}, key="c:{customer}", on_busy="requeue")
    add_schedule("seven", task, tick, args=[7])
    fire_stored(app)
    job = QueueStarter(print, app).jobs["job"]
    for left in (1, 1, 0):
        [message] = sweep(app)
        with suppress(OSError):
            deliver(app, message)
        asked = [reruns.request(job, reruns.failed_runs("job"), actor="a")[0] for _ in range(2)]
        assert (Failure.objects.count(), asked) == (left, [left, 0])
    assert (seen, statuses()) == ([(7, tick)] * 3, ["failed", "failed", "succeeded"])
