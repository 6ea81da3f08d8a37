"""The last sign of life of a scheduler, which the alert `DistlockNoScheduler` counts from."""

import pytest

from django_distlock import single_instance
from django_distlock.jobs import ledger
from django_distlock.jobs.ticks import from_micros, to_micros
from django_distlock.models import SchedulerRow
from django_distlock.operations.status import current_status
from tests.scheduling.conftest import site  # noqa: F401
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("sqlite")


def last_seen():
    return current_status().scheduler_last_seen


def test_it_outlasts_a_clean_stop_while_there_is_a_schedule(site):  # noqa: F811
    site.jobs("job = single_instance(name='yearly', schedule='0 3 1 1 *')(lambda: None)")
    began = ledger.now()
    scheduler = site.scheduler()
    wait_until(SchedulerRow.objects.exists)
    scheduler.terminate()
    scheduler.wait()
    assert not SchedulerRow.objects.exists()
    assert began < last_seen() < ledger.now()


def test_a_dead_scheduler_counts_only_if_something_needs_it(store):
    now = to_micros(ledger.now())
    SchedulerRow.objects.create(id="a", node="a", pid=1, jobs=[], seen_at=now)
    assert last_seen() == from_micros(now)
    SchedulerRow.objects.update(seen_at=1)
    assert last_seen() is None
    job = single_instance(name="job", recover=1)(lambda: None)
    assert last_seen() == from_micros(1)
    del job  # it is declared only while it lives
