"""Many calls of one job, in real schedulers: which child takes which, and who waits."""

import os
import sys
from contextlib import suppress

import psutil
import pytest

from django_distlock.models import Run
from tests.scheduler.conftest import is_gone, open_calls, statuses
from tests.support.waiting import stays_true, wait_until

pytestmark = pytest.mark.stores("postgres")

JOB = """
from django.utils import timezone
from django_distlock import add_schedule

@single_instance(name="each", {options})
def each(number):
    note("began", number=number)
    {body}
    note("ended", number=number)

@single_instance(name="other")
def other():
    note("other")

def add(count, job=each):
    now = timezone.now()
    for n in range(count):
        args = [n] if job is each else []
        add_schedule(f"{{job.__name__}}:{{n}}", job, now + timezone.timedelta(0, 0, n), args=args)
"""
OWN_LOCK = "key='each:{number}', on_busy='requeue'"


def add(site, arguments):
    code = f"from site_app.tasks import *; add({arguments})"
    assert site.manage("shell", "-c", code).wait(60) == 0


def burst(site, count, body="pass", options=OWN_LOCK):
    site.jobs(JOB.format(options=options, body=body))
    add(site, count)


def most_at_once(site):
    running = [0]
    for note in site.notes(None):
        running.append(running[-1] + (1 if note.what == "began" else -1))
    return max(running)


def test_a_child_takes_the_next_call_after_a_success_and_ends_when_none_is_due(site):
    burst(site, 120)
    site.scheduler("node-1", "--concurrency=4")
    wait_until(lambda: site.output().count("each: succeeded in") == 120)
    assert sorted(note.number for note in site.notes("ended")) == list(range(120))
    assert most_at_once(site) <= 3  # one place is kept for the other job
    pids = {note.pid for note in site.notes("began")}
    assert len(pids) < 30
    wait_until(lambda: all(map(is_gone, pids)))
    assert not open_calls()


@pytest.mark.parametrize(
    "body",
    [
        "raise ValueError",
        "import threading; threading.Thread(target=time.sleep, args=[9], daemon=True).start()",
        "globals()['leaked'] = Lock(f'leaked:{number}').acquire()",
    ],
    ids=["failure", "thread", "lock"],
)
def test_a_run_that_fails_or_leaves_something_behind_is_its_childs_last(site, body):
    burst(site, 3, body)
    site.once("--concurrency=1")
    assert len({note.pid for note in site.notes("began")}) == 3


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_children_leave_no_file_open_in_their_scheduler(site):
    burst(site, 2, options=f"{OWN_LOCK}, keep_output=True")
    scheduler = psutil.Process(site.scheduler().pid)

    def pipes():
        links = []
        for entry in os.scandir(f"/proc/{scheduler.pid}/fd"):
            with suppress(OSError):
                links.append(os.readlink(entry))
        return sum("pipe" in link for link in links) + len(scheduler.net_connections("unix"))

    wait_until(lambda: site.output().count("each: succeeded in") == 2)
    before = pipes()
    add(site, "6); add(6, other")
    wait_until(lambda: site.output().count("succeeded in") == 14)
    wait_until(lambda: pipes() <= before)


def test_a_child_that_stays_gets_arguments_of_any_size(site):
    site.jobs(JOB.format(options="", body="pass"))
    code = "for n in (1, 2, 9999): add_schedule(str(n), each, timezone.now(), args=['é' * n])"
    assert site.manage("shell", "-c", f"from site_app.tasks import *\n{code}").wait(60) == 0
    site.once()
    assert [len(note.number) for note in site.notes("ended")] == [1, 2, 9999]
    assert len({note.pid for note in site.notes("ended")}) == 1


def test_calls_that_share_a_lock_take_turns_in_order(site):
    burst(site, 12, options="")
    site.once()
    assert [note.number for note in site.notes("began")] == list(range(12))
    assert (most_at_once(site), statuses("each")) == (1, ["succeeded"] * 12)


def test_two_schedulers_share_a_burst_and_leave_room_for_another_job(site):
    burst(site, 10, "wait_for('finish')")
    for node in ("node-1", "node-2"):
        site.scheduler(node, "--concurrency=3")
    wait_until(lambda: len(site.notes("began")) == 4)
    add(site, "1, other")
    wait_until(lambda: statuses("other") == ["succeeded"])
    stays_true(lambda: len(site.notes("began")) == 4, 0.5)
    assert sorted(note.node for note in site.notes("began")) == ["node-1"] * 2 + ["node-2"] * 2
    site.set("finish")
    wait_until(lambda: not open_calls())
    assert statuses("each") == ["succeeded"] * 10


def test_the_death_of_a_child_in_its_second_call_is_that_calls_crash(site):
    dies = "number == 1 and current_run().number == 1 and os.kill(os.getpid(), 9)"
    burst(site, 3, dies, f"{OWN_LOCK}, recover=1")
    site.once("--concurrency=1")
    assert site.notes("began")[0].pid == site.notes("began")[1].pid
    assert Run.objects.get(status="crashed").key == "each:1"
    assert sorted(note.number for note in site.notes("ended")) == [0, 1, 2]
