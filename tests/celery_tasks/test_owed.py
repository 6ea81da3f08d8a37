"""Scheduled and recovered tasks, with a real worker, a real scheduler and real beats."""

import os
import signal
import subprocess
import uuid
from datetime import timedelta

import pytest

from django_distlock import Lock
from django_distlock.jobs import ledger, owed
from django_distlock.jobs.spec import BY_HAND
from django_distlock.models import OwedRun, Run, SchedulerRow
from tests.support.celery_cluster import start_beat, start_worker, wait_until_ready
from tests.support.waiting import wait_until

from . import tasks
from .cluster import outcome, running_cluster

pytestmark = [pytest.mark.stores("postgres"), pytest.mark.xdist_group("celery-owed")]

MODULE = "tests.celery_tasks.owed_tasks"
LEASE = 2


@pytest.fixture(scope="module")
def workers(servers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("owed")
    (folder / "with_app.py").write_text(
        "from project_settings import *\nimport tests.support.celery_app\n"
    )
    with running_cluster(servers, folder, ["prefork"], [MODULE], LEASE) as cluster:
        log = folder / "scheduler.log"
        with log.open("w") as output:
            scheduler = cluster.project.start(
                *("django", "distlock", "scheduler"),
                env={"DJANGO_SETTINGS_MODULE": "with_app", "CELERY_SKIP_CHECKS": "1"},
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        scheduler.log, cluster.scheduler = log, scheduler
        cluster.workers.append(scheduler)
        wait_until(lambda: "scheduled job(s)" in log.read_text() or scheduler.poll() is not None)
        assert scheduler.poll() is None, log.read_text()
        yield cluster


def task(cluster, name, *args, **options):
    return cluster.app.signature(f"{MODULE}.{name}", args).set(**options)


def owe(kind, job, prefix="", life=60):
    task_id, now = f"{prefix}{uuid.uuid4()}", ledger.now()
    owed.add(kind, job, job, task_id, now, now + timedelta(seconds=life))
    return task_id


def statuses(task_id):
    return list(Run.objects.filter(task_id=task_id).order_by("pk").values_list("status", flat=True))


def wait_until_settled(task_id):
    wait_until(lambda: not OwedRun.objects.filter(task_id=task_id).exists())


def test_beats_and_a_scheduler_send_each_tick_once(cluster):
    project = cluster.project
    beat = start_beat(project, "beat")
    embedded = start_worker(
        project, "embedded", "-P", "solo", "-B", "--scheduler=django_distlock.beat.Scheduler"
    )
    beats = SchedulerRow.objects.filter(kind="beat")
    wait_until(lambda: beats.count() == 2)
    assert all("ticking" in row.jobs for row in beats)
    since = ledger.now()
    runs = Run.objects.filter(job="ticking", tick__gt=since).order_by("tick")
    wait_until(lambda: runs.filter(status="succeeded").count() >= 2)
    cluster.scheduler.send_signal(signal.SIGSTOP)  # from here on, the beats do it alone
    try:
        wait_until(lambda: runs.filter(status="succeeded").count() >= 4)
    finally:
        cluster.scheduler.send_signal(signal.SIGCONT)
    first = list(runs[:2])
    assert first[1].tick - first[0].tick == timedelta(seconds=2)
    sent = cluster.log() + beat.log.read_text() + embedded.log.read_text()
    for run in first:
        assert sent.count(f"Sent ticking[{run.task_id}]") == 1
        assert outcome(cluster.app.AsyncResult(run.task_id)) == [run.task_id, run.tick.isoformat()]
    for process in (beat, embedded):
        process.terminate()
    for process in (beat, embedded):
        assert process.wait(30) == 0, process.log.read_text()
        assert "Traceback" not in process.log.read_text()
    assert not beats.filter(pid=beat.pid).exists()


def test_a_busy_lock_keeps_a_tick_owed_unless_it_says_skip(cluster):
    with Lock("yearly"), Lock("impatient"):
        patient, impatient = owe("tick", "yearly"), owe("tick", "impatient")
        wait_until(OwedRun.objects.filter(task_id=patient, reason__contains="held").exists)
        wait_until_settled(impatient)
    wait_until_settled(patient)
    assert outcome(cluster.app.AsyncResult(patient)) == "done"
    assert (statuses(patient), statuses(impatient)) == (["succeeded"], ["skipped"])


def test_run_now_ignores_a_used_tick(cluster):
    assert outcome(task(cluster, "yearly").delay()) == "done"
    task_id = owe("by hand", "yearly", BY_HAND)
    assert outcome(cluster.app.AsyncResult(task_id)) == "done"
    wait_until_settled(task_id)


def test_a_whole_workers_death_is_recovered_with_no_expiry(cluster, scene):
    doomed = start_worker(cluster.project, "doomed", "-P", "solo", "-Q", "doomed")
    wait_until_ready(doomed)
    first = task(cluster, "waiting", scene.key, queue="doomed", expires=LEASE)
    result = (first | cluster.signature(tasks.callback, scene.key)).delay()
    scene.wait_for("start")
    assert scene.key in OwedRun.objects.get(task_id=result.parent.id).message
    os.killpg(doomed.pid, signal.SIGKILL)
    doomed.wait()
    scene.gate.set()
    wait_until(lambda: ledger.now() > scene.runs()[0].started_at + timedelta(seconds=LEASE))
    cluster.app.control.add_consumer("doomed", destination=["celery@prefork"])
    assert outcome(result) == "done"
    assert scene.statuses() == ["crashed", "succeeded"]
    wait_until_settled(result.parent.id)
