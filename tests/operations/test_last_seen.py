"""The last sign of life of a scheduler, which the alert `DistlockNoScheduler` counts from."""

import pytest

from django_distlock import single_instance
from django_distlock.jobs.ticks import from_micros, to_micros
from django_distlock.models import SchedulerRow
from django_distlock.operations.status import current_status
from django_distlock.prometheus import exposition
from django_distlock.runs import ledger
from tests.scheduler.conftest import site  # noqa: F401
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


@pytest.mark.parametrize("option", [{"schedule": "1h"}, {"recover": 1}], ids=str)
def test_the_gauge_is_0_if_a_scheduler_is_needed_and_none_is_on_record(store, option):
    gauge = b"\ndistlock_scheduler_last_seen_timestamp_seconds "
    assert gauge not in exposition(current_status())
    job = single_instance(name="job", **option)(lambda: None)
    assert last_seen() is None  # so that the admin shows no date
    assert gauge + b"0.0\n" in exposition(current_status())
    del job
