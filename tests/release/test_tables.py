"""An upgrade of the tables that the release made, while the release runs on them."""

import pytest

from .program import (
    acquire,
    age_runs,
    begin_with_row_lock,
    check,
    commit,
    fail_job,
    manage,
    release,
    report,
    rows,
    run_job,
    start_beat_entry,
)

pytestmark = pytest.mark.with_fallback_too

ONE_TICK = "36500d"  # from 1970 to 2069


def fill(node):
    assert node.call(run_job, "once é", once_per=ONE_TICK)
    assert not node.call(run_job, "once é", once_per=ONE_TICK)
    assert node.call(run_job, "spaced", min_interval="1h")
    node.call(fail_job, "broken")
    for name in ("paused", "pinned"):
        assert node.call(run_job, name)
    node.call(manage, "distlock", "pause", "paused", "--reason", "stock-taking")
    node.call(manage, "distlock", "pin", "pinned", "elsewhere-*")
    assert node.call(begin_with_row_lock, "row")
    node.call(commit)
    node.call(start_beat_entry)


def assert_obeys_the_ledger(node):
    assert not node.call(run_job, "once é", once_per=ONE_TICK)
    assert not node.call(run_job, "spaced", min_interval="1h")
    assert not node.call(run_job, "paused")
    assert not node.call(run_job, "pinned")
    assert node.call(run_job, "broken")


def test_an_upgrade_keeps_every_row_and_the_release_goes_on(empty_database, project, old, node):
    project.configure(DATABASES=empty_database)
    released, new = old(), node("new", settings={"DATABASES": empty_database})
    released.call(manage, "migrate")
    fill(released)
    before, history = released.call(rows), released.call(report, "history")
    assert all(before[model] for model in ("Run", "Job", "Event", "BeatEntry", "Guard"))

    # New code on the old tables waits its turn, and then migrates under the lock.
    assert released.call(acquire, "migrate")
    assert "Skipped" in new.call(manage, "run_locked", "-v", "2", "migrate")
    released.call(release, "migrate")
    held = released.call(acquire, "held")
    done = project.manage("run_locked", "--skip-exit-code", "9", "migrate")
    assert done.returncode == 0, done.stderr
    assert "Running migrations" in done.stdout
    assert "[ ]" not in new.call(manage, "showmigrations", "django_distlock")

    after = released.call(rows)
    for model, old_rows in before.items():
        assert [row for row in old_rows if row not in after[model]] == [], model
    as_new_reads_it = {run["id"]: run for run in new.call(report, "history")}
    for run in history:
        assert {key: as_new_reads_it[run["id"]][key] for key in run} == run

    released.call(check, "held")
    assert new.call(acquire, "held") is None
    released.call(release, "held")
    assert new.call(acquire, "held") > held
    assert released.call(acquire, "migrate")

    assert_obeys_the_ledger(new)
    assert_obeys_the_ledger(released)

    # Old code on the new tables makes rows of each kind, and reads those of new code.
    assert new.call(run_job, "by new", once_per="0 3 * * *")
    assert new.call(run_job, "zoned", once_per="CRON_TZ=Asia/Tokyo 0 3 ? * sat-sun")
    assert new.call(run_job, "as typed", once_per="0~9 3 ? * friday-0")
    assert released.call(run_job, "by old", once_per="0 3 * * *")
    released.call(manage, "distlock", "pause", "by new")
    assert released.call(begin_with_row_lock, "another row")
    released.call(commit)
    status = released.call(report, "status")
    assert all(backend["healthy"] for backend in status["backends"])
    jobs = {job["name"]: (job["last_result"], job["paused"]) for job in status["jobs"]}
    assert (jobs["by new"], jobs["by old"]) == (("succeeded", True), ("succeeded", False))

    released.call(age_runs, "broken")
    runs = released.call(rows)["Run"]
    released.call(manage, "distlock", "prune")
    kept = {run["id"] for run in released.call(rows)["Run"]}
    assert kept == {run["id"] for run in runs if run["job"] != "broken"}
    new.call(check, "held")
    assert released.call(acquire, "held") is None
