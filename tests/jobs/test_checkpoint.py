"""`checkpoint()` away from a scheduler. tests/scheduler/test_deploys.py has the hand-over."""

import os
from contextvars import Context

import pytest

from django_distlock import Lock, LockLost, checkpoint, current_lease, single_instance
from django_distlock.jobs import checkpoints
from django_distlock.models import Run
from tests.support.locks import lease_rows, renew_now


def test_it_does_nothing_outside_a_job_even_while_a_scheduler_stops(monkeypatch):
    monkeypatch.setattr(checkpoints, "stopping", {os.getpid()})
    assert Context().run(checkpoint) is None  # without the leases that other tests have left


@pytest.mark.stores("sqlite")
def test_it_raises_once_the_jobs_lease_is_lost_even_under_another_lock(store):
    passed = []

    @single_instance(name="job")
    def job():
        checkpoint()
        passed.append("held")
        lease_rows(lambda rows: rows.update(expires=0))
        renew_now(current_lease())
        with Lock("inner"):
            checkpoint()
            passed.append("lost")

    with pytest.raises(LockLost, match="job"):
        job()
    assert passed == ["held"]
    assert Run.objects.get().status == "lost"


def call_checkpoints(count):
    single_instance(name="job", audit=False)(lambda: [checkpoint() for _ in range(count)])()


@pytest.mark.stores("postgres")
def test_it_costs_no_request(node):
    a = node(relay=True, lease=3600)
    a.call(call_checkpoints, 0)
    requests = []
    for count in (0, 1000):
        a.relay.requests = 0
        a.call(call_checkpoints, count)
        requests.append(a.relay.requests)
    assert requests[0] == requests[1] > 0
