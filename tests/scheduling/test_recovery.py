"""`recover`, with real schedulers whose children are killed, frozen and cut off."""

import os
import signal

import pytest

from django_distlock.backends import get_backend
from django_distlock.models import Job, OwedRun, Run
from django_distlock.operations import actions
from tests.support.app.models import Counter
from tests.support.waiting import stays_true, wait_until

LEASE = 3
# A tick that lasts for years, so that no test meets the next one.
JOB = """
@single_instance(name="job", schedule="3650d", recover=2, {options})
def job():
    {writes}
    note("began")
    wait_for("finish")
    note("ended")
"""
FREEZE_BEFORE_THE_BODY = """
from django.dispatch import receiver
from django_distlock.signals import run_started

@receiver(run_started)
def freeze_once(**kwargs):
    if not Path("froze").exists():
        Path("froze").touch()
        signal.raise_signal(signal.SIGSTOP)
"""


def statuses():
    return list(Run.objects.order_by("pk").values_list("status", flat=True))


def settled():
    return not OwedRun.objects.exists()


@pytest.fixture
def begin(site, store):
    """Start schedulers, and return the note of the run that one of them has begun."""

    def begin(*, atomic=False, nodes=1, options="", setup="", **how):
        site.project.configure(**store.settings(LEASE=LEASE))
        writes = "Counter.write(Counter.read() + 1)" if atomic else ""
        site.jobs(setup + JOB.format(options=f"atomic={atomic}, {options}", writes=writes))
        site.miss_ticks("job", days=7300)
        site.schedulers = {f"node-{n}": site.scheduler(f"node-{n}", **how) for n in range(nodes)}
        return wait_until(lambda: site.notes("began"))[0]

    return begin


@pytest.mark.stores("postgres", "mariadb", "redis", "zookeeper", "redis+table")
def test_another_node_finishes_the_tick_of_a_dead_one_and_it_commits_once(site, begin):
    first = begin(atomic=True, nodes=2)
    site.schedulers[first.node].kill()
    os.kill(first.pid, signal.SIGKILL)

    site.set("finish")
    wait_until(lambda: statuses() == ["crashed", "succeeded"] and settled())
    (second,) = site.notes("ended")
    assert (second.node != first.node, second.tick) == (True, first.tick)
    assert Counter.read() == 1
    assert site.output().count("ERROR") == 1
    assert "will be started again (1 of 2)" in site.output()


@pytest.mark.stores("redis")
@pytest.mark.parametrize("options", ["limit=3", "keys=['a', 'b']"])
def test_a_job_with_limit_or_keys_is_recovered_too(site, begin, options):
    first = begin(atomic=True, options=options)
    stays_true(lambda: statuses() == ["running"], LEASE)
    os.kill(first.pid, signal.SIGKILL)

    site.set("finish")
    wait_until(lambda: statuses() == ["crashed", "succeeded"] and settled())
    assert Counter.read() == 1


@pytest.mark.stores("sqlite")
def test_a_job_that_kills_its_process_stops_at_its_budget(site):
    site.jobs("""
        @single_instance(name="job", schedule="3650d", recover=2)
        def job():
            time.sleep(1)
            os.kill(os.getpid(), signal.SIGKILL)
    """)
    site.miss_ticks("job", days=7300)
    site.scheduler(same_host=True)

    wait_until(lambda: "ERROR job (key 'job') has died 3 times" in site.output(), 60)
    wait_until(settled)  # the sweep reports first, and deletes afterwards
    wait_until(lambda: site.output().count("job: crashed (killed by signal 9)") == 3)
    assert statuses() == ["crashed"] * 3


@pytest.mark.stores("postgres")
def test_a_frozen_atomic_run_is_replaced_and_rolls_back_when_it_wakes(site, begin):
    first = begin(atomic=True, nodes=2)
    os.kill(first.pid, signal.SIGSTOP)
    wait_until(lambda: statuses() == ["crashed", "running"])  # which waits for the row lock

    site.set("finish")
    os.kill(first.pid, signal.SIGCONT)
    wait_until(lambda: statuses() == ["lost", "succeeded"] and settled())
    assert Counter.read() == 1


def evict_the_key():
    get_backend().client.command(b"DEL", get_backend().keys("job")[0])


@pytest.mark.stores("redis")
@pytest.mark.parametrize("atomic", [False, True])
def test_a_lost_key_starts_no_second_copy_of_a_run_that_goes_on(site, begin, atomic):
    begin(atomic=atomic, nodes=2)
    evict_the_key()
    wait_until(lambda: statuses() == ["lost"])
    stays_true(lambda: statuses() == ["lost"], LEASE + 3)

    site.set("finish")
    wait_until(settled)
    # Only the atomic run has undone its work.
    assert statuses() == (["lost", "succeeded"] if atomic else ["lost"])
    assert Counter.read() == atomic
    assert "crashed" not in site.output()


@pytest.mark.stores("redis")
def test_a_run_that_dies_after_it_lost_its_lock_is_recovered(site, begin):
    first = begin()
    evict_the_key()
    wait_until(lambda: statuses() == ["lost"])
    os.kill(first.pid, signal.SIGKILL)

    site.set("finish")
    wait_until(lambda: statuses() == ["crashed", "succeeded"] and settled())


@pytest.mark.stores("redis")
def test_no_crash_is_recorded_while_the_backend_is_down(site, begin, store):
    first = begin()
    os.kill(first.pid, signal.SIGKILL)  # first, or it might live to record that its lease is lost
    store.server.kill()
    stays_true(lambda: statuses() == ["running"], LEASE + 2)

    site.set("finish")
    store.server.start()
    wait_until(lambda: statuses() == ["crashed", "succeeded"])


@pytest.mark.stores("postgres")
@pytest.mark.parametrize("then", ["ends", "dies"])
def test_a_run_that_was_released_by_force_is_not_recovered(site, begin, then):
    first = begin(atomic=True)
    if then == "dies":
        os.kill(first.pid, signal.SIGKILL)
    assert actions.force_release("default", "job", Run.objects.get().claim, actor="ops", reason="x")

    wait_until(lambda: statuses() == ["lost"] and settled())
    assert "released by ops. Its code may still be running" in Run.objects.get().reason
    site.set("finish")
    wait_until(lambda: "job: " in site.output())
    stays_true(lambda: statuses() == ["lost"], 2)


@pytest.mark.stores("postgres")
def test_recovery_waits_while_paused_whoever_marked_the_crash(site, begin):
    first = begin()
    actions.pause(Job.objects.get(), actor="ops")
    os.kill(first.pid, signal.SIGKILL)
    Run.objects.update(status="crashed", running_under=None)  # as the first release does

    wait_until(lambda: OwedRun.objects.get().crashes == 1)
    stays_true(lambda: statuses() == ["crashed"], 2)
    site.set("finish")
    actions.resume(Job.objects.get(), actor="ops")
    wait_until(lambda: statuses() == ["crashed", "succeeded"] and settled())


@pytest.mark.stores("postgres", "mariadb", "redis")
def test_a_run_that_froze_before_its_body_keeps_the_tick_for_its_recovery(site, begin):
    begin(nodes=2, setup=FREEZE_BEFORE_THE_BODY)
    frozen = Run.objects.earliest("pk")
    os.kill(frozen.pid, signal.SIGCONT)
    wait_until(lambda: "did not run: The lease on 'job' is lost" in site.output())
    site.set("finish")
    wait_until(lambda: settled() and not Run.objects.exclude(running_under=None).exists())
    started = Run.objects.exclude(series=None).order_by("pk")
    assert [(run.status, bool(run.tick_claim)) for run in started] == [
        ("lost", True),
        ("succeeded", False),
    ]
    assert len(site.notes("began")) == 1


@pytest.mark.stores("postgres", "redis")  # the ledger is down, or only the lock server
def test_a_stopping_scheduler_says_when_it_cannot_record_the_run_that_it_ended(site, store, begin):
    begin(same_host=True)
    scheduler = site.schedulers["node-0"]
    scheduler.terminate()
    wait_until(lambda: "Waiting for job" in site.output())
    store.server.kill()
    if store.name == "redis":
        wait_until(lambda: statuses() == ["lost"])
    scheduler.terminate()
    assert scheduler.wait(60) == 0
    assert "The next scheduler has to record the runs that were ended" in site.output()
