"""Our worker takes the messages that a release has left in the queue."""

from datetime import datetime

import pytest
from django.db.models import F

from tests.support.waiting import wait_until

from . import program
from .conftest import each_release, stop
from .program import acquire, call, rows, update

MINUTE = 60 * 10**6  # in a beat entry's row


@pytest.mark.stores("postgres")
@each_release
def test_each_queued_message_runs_once(site, broker, release):
    site.project.configure(CELERY_IMPORTS=["tests.release.messages"])
    old = site.program(release)
    worker = site.worker(release, "--pool=solo")
    assert old.call(acquire, "patient")
    old.call(call, "messages.send", "plain", "done", "done")
    old.call(call, "messages.send", "patient", "requeued", "requeued", {"é": [1, None]})
    wait_until(lambda: site.notes(sent="patient", pid=worker.pid))
    stop(worker)
    old.call(program.release, "patient")

    old.call(call, "messages.send", "plain", "done", "done")
    for _ in range(2):
        old.call(call, "messages.send", "plain", "waiting", "waiting")
    old.call(call, "messages.beat_once")
    assert old.call(update, "BeatEntry", {"name": "entry"}, tick=F("tick") - 90 * MINUTE)
    old.call(call, "messages.beat_once")
    (tick,) = site.notes(sent="ticking")
    stop(old.process)

    new = site.program()
    new.call(call, "messages.beat_once")
    assert site.notes(sent="ticking") == [tick]
    worker = site.worker(None, "--pool=solo")
    wait_until(lambda: site.notes(ran="patient") and site.notes(ran="ticking"))
    stop(worker)

    assert [note.args for note in site.notes(ran="plain")] == [["done"], ["waiting"]]
    assert [note.args for note in site.notes(ran="patient")] == [["requeued", {"é": [1, None]}]]
    assert [note.args for note in site.notes(ran="ticking")] == [["beat"]]
    (run,) = [run for run in new.call(rows, "Run", "job", "tick") if run["job"] == "ticking"]
    assert run["tick"] == datetime.fromisoformat(tick.fired_at).replace(microsecond=0)
