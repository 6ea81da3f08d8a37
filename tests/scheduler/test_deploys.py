"""Stopping a scheduler while its jobs run: `checkpoint()` and `--grace`."""

import pytest

from django_distlock.models import Call, Run
from tests.scheduler.conftest import open_calls, statuses
from tests.support.app.models import Counter
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("postgres")


def test_a_job_goes_on_from_a_checkpoint_at_another_node_and_at_no_cost(site):
    site.due("""
        import asyncio

        def is_last_node():
            return settings.DISTLOCK_NODE == "node-3"

        def work():
            note("began")
            while not is_last_node():
                try:
                    checkpoint()
                except Exception:
                    note("swallowed")
                time.sleep(0.02)

        @due()
        def plain():
            work()

        @due(atomic=True)
        def atomic():
            Counter.write(Counter.read() + 1)
            work()

        @due()
        async def coroutine():
            note("began")
            while not is_last_node():
                checkpoint()
                await asyncio.sleep(0.02)

        @due(recover=1)
        def crashes_later():
            work()
            if not Path("crashed").exists():
                Path("crashed").touch()
                os._exit(1)
    """)
    old = site.scheduler("node-1", same_host=True)
    for began, node in ((4, "node-2"), (8, "node-3")):
        wait_until(lambda began=began: len(site.notes("began")) == began)
        new = site.scheduler(node, same_host=True)
        old.terminate()
        assert old.wait(30) == 0
        old = new
    wait_until(lambda: not open_calls())

    for job in ("plain", "atomic", "coroutine"):
        assert statuses(job) == ["retried", "retried", "succeeded"]
        nodes = [note.node for note in site.notes("began") if note.job == job]
        assert nodes == ["node-1", "node-2", "node-3"]
    assert statuses("crashes_later") == ["retried", "retried", "crashed", "succeeded"]
    assert len({note.tick for note in site.notes("began")}) == 1
    assert Call.objects.filter(state="done").count() == 4
    assert Counter.read() == 1
    assert not site.notes("swallowed")
    assert not Run.objects.filter(status="retried").exclude(error="").exists()
    assert site.output().count("ERROR") <= 1  # the crash


def test_runs_that_outlast_the_grace_have_crashed_however_they_end(site):
    site.due("""
        import asyncio
        from django.core.management import BaseCommand, call_command

        def work():
            note("began")
            try:
                wait_for("deployed")
            finally:
                note("finally")

        class Command(BaseCommand):
            def handle(self, **options):
                stops = []
                signal.signal(signal.SIGTERM, lambda *_: stops.append(True))
                note("began")
                while not (stops or Path("deployed").exists()):
                    time.sleep(0.02)

        @due()
        def plain():
            work()

        @due(recover=1, atomic=True)
        def atomic():
            Counter.write(Counter.read() + 1)
            work()

        @due(recover=1)
        def returns():
            call_command(Command())

        @due(recover=1)
        async def coroutine():
            note("began")
            try:
                while not Path("deployed").exists():
                    await asyncio.sleep(0.02)
            finally:
                note("finally")
    """)
    scheduler = site.scheduler("node-1", "--grace", " 0.2S")
    wait_until(lambda: len(site.notes("began")) == 4)
    scheduler.terminate()
    assert scheduler.wait(30) == 0
    assert sorted(note.job for note in site.notes("finally")) == ["atomic", "coroutine", "plain"]
    assert list(Run.objects.values_list("status", flat=True)) == ["crashed"] * 4

    site.set("deployed")
    site.once(node="node-2")
    assert statuses("plain") == ["crashed"]
    for job in ("atomic", "returns", "coroutine"):
        assert statuses(job) == ["crashed", "succeeded"]
    assert Counter.read() == 1
