"""A one-off waits for as long as it takes."""

import pytest

from django_distlock import add_schedule, single_instance
from django_distlock.jobs.registry import declared_jobs
from django_distlock.models import Call, Run
from django_distlock.scheduler.duties import JobScheduler
from django_distlock.scheduler.starters import Starter
from django_distlock.scheduler.task_queue import TaskQueue
from tests.schedules.conftest import DAY, HOUR, NOON


@pytest.mark.parametrize(("rule", "copies"), [(Starter, [1]), (TaskQueue, range(5, 16))])
def test_in_a_queue_with_no_worker_and_few_copies_are_sent(clock, report, rule, copies):
    sent = []

    class Queue(Starter):
        jobs, start, time_to_start = declared_jobs(), sent.append, rule.time_to_start

    add_schedule("trial", report, NOON, args=[1])
    scheduler = JobScheduler(Queue(), "once")
    for hours in range(72):
        clock.move_to(NOON + hours * HOUR)
        scheduler.fire()
        scheduler.sweep()
    assert len(sent) in copies
    assert (Call.objects.get().state, Run.objects.count()) == ("waiting", 0)


def test_for_min_interval(clock):
    ran = []
    job = single_instance(name="job", min_interval="1h")(lambda number: ran.append(number))
    for number in range(2):
        add_schedule(f"once:{number}", job, NOON, args=[number])
    clock.run_at(NOON, NOON + HOUR / 2)
    assert len(ran) == 1
    clock.run_at(NOON + DAY)
    assert sorted(ran) == [0, 1]


def test_a_call_for_another_node_keeps_no_follow_up_from_running(clock, report):
    elsewhere = single_instance(name="elsewhere", nodes=["elsewhere"])(lambda: None)
    first = single_instance(name="first")(lambda: add_schedule("next", report, NOON, args=[1]))
    add_schedule("elsewhere", elsewhere, NOON)
    add_schedule("first", first, NOON)
    clock.run_at(NOON)
    assert report.calls == [1]
