"""`distlock scheduler --once`."""

import pytest

from django_distlock.models import Run
from tests.scheduler.conftest import one_tick, open_calls, statuses

pytestmark = pytest.mark.stores("postgres")


def test_it_runs_all_that_is_due_within_its_concurrency_and_only_once(site):
    jobs = {f"job_{number}": ("time.sleep(0.05); note('ended')",) for number in range(6)}
    one_tick(site, exits=("note('ended'); sys.exit(1)",), **jobs)
    site.once("--concurrency=2")
    assert [statuses(job) for job in jobs] == [["succeeded"]] * 6
    assert statuses("exits") == ["failed"]
    (error,) = (line for line in site.output().splitlines() if line.startswith("ERROR"))
    assert "exits" in error
    running = 0
    for note in site.notes(None):
        running += 1 if note.what == "began" else -1
        assert running <= 2
    assert not open_calls()

    site.once()
    assert Run.objects.count() == 7


def test_it_exits_with_69_when_the_ledger_is_down(site, store):
    one_tick(site, job=("pass",))
    store.server.stop()
    assert site.manage("distlock", "scheduler", "--once").wait(60) == 69
    assert "Traceback" not in site.output()
    assert not site.notes("began")
