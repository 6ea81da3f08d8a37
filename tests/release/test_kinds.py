"""The release knows neither `limit` nor `keys`, and must not take such runs for crashed."""

import pytest

from django_distlock import single_instance
from django_distlock.models import Run

from .program import acquire, manage, report, run_job


@pytest.mark.stores("postgres", "redis")
def test_its_status_prune_and_next_holder_leave_a_run_with_limit_or_keys_alone(store, old):
    released = old()

    @single_instance(name="render", limit=2)
    @single_instance(name="move", keys=["a", "b"])
    def while_both_run():
        assert released.call(acquire, "b") is None
        released.call(manage, "distlock", "prune")
        jobs = released.call(report, "status")["jobs"]
        assert [job["last_result"] for job in jobs] == ["running", "running"]
        assert released.call(run_job, "render")  # which is why a deploy must pause the job
        return [run.status for run in Run.objects.order_by("pk")]

    assert while_both_run() == ["running", "running", "succeeded"]
