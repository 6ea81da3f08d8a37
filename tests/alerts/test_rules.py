"""The shipped rules, under `promtool test rules`.

A series has one value a minute. `1x9` is ten ones, and `stale` is a scrape that lacks the series.
"""

import pytest
import yaml

from tests.support.prometheus import RULES, promtool

[GROUP] = yaml.safe_load(RULES.read_text())["groups"]
ALERTS = {rule["alert"]: rule for rule in GROUP["rules"]}
SEEN = "scheduler_last_seen_timestamp_seconds"


def series(metric, values, node="a", job="shop", **labels):
    pairs = ",".join(f'{k}="{v}"' for k, v in {"job": job, "instance": node, **labels}.items())
    return {"series": f"distlock_{metric}{{{pairs}}}", "values": values}


def on_both_nodes(metric, values, **labels):
    return [series(metric, values, node, **labels) for node in "ab"]


UP = on_both_nodes("ledger_up", "1x30")


@pytest.fixture
def check(tmp_path):
    """Assert all that fires at each given minute, as {alert: [(labels, summary), ...]}."""

    def check(inputs, firing_at):
        expectations = [
            {
                "eval_time": f"{minute}m",
                "alertname": name,
                "exp_alerts": [
                    {
                        "exp_labels": rule["labels"] | labels,
                        "exp_annotations": rule["annotations"] | {"summary": summary},
                    }
                    for labels, summary in firing.get(name, [])
                ],
            }
            for minute, firing in firing_at.items()
            for name, rule in ALERTS.items()
        ]
        assert {name for firing in firing_at.values() for name in firing} <= set(ALERTS)
        test = {"interval": "1m", "input_series": inputs, "alert_rule_test": expectations}
        path = tmp_path / "test.yml"
        path.write_text(yaml.safe_dump({"rule_files": [str(RULES)], "tests": [test]}))
        promtool("test", "rules", path)

    return check


def firing(alert, summary, **labels):
    return {alert: [({"job": "shop"} | labels, summary)]}


NO_SCHEDULER = firing("DistlockNoScheduler", "No scheduler or beat is alive.")
ABSENT = "No node gives the metrics of django-distlock."


def test_a_healthy_project_is_quiet(check):
    inputs = [
        *UP,
        *on_both_nodes(SEEN, "0+60x30"),
        *on_both_nodes("backend_up", "1x30", alias="default"),
        *on_both_nodes("backend_fallen_back", "0x30", alias="default"),
        *on_both_nodes("job_overdue", "0x30", name="nightly"),
        *on_both_nodes("job_last_run_failed", "0x30", name="nightly"),
        *on_both_nodes("job_failed_keys", "0x30", name="nightly"),
        *on_both_nodes("job_cannot_start", "0x30", name="nightly"),
        *on_both_nodes("job_waiting_calls", "500x30", name="nightly"),
        *on_both_nodes("job_oldest_waiting_seconds", "3600x30", name="nightly"),
        *on_both_nodes("job_paused", "0x30", name="nightly"),
    ]
    check(inputs, {0: {}, 30: {}})


def test_an_overdue_job_is_one_alert_however_many_nodes_report_it(check):
    inputs = [
        *UP,
        *on_both_nodes("job_overdue", "0 1 1 0", name="nightly"),
        *on_both_nodes("job_overdue", "0x3", name="hourly"),
        series("job_overdue", "0x3", job="blog", name="nightly"),
    ]
    overdue = firing("DistlockJobOverdue", "nightly is overdue.", name="nightly")
    check(inputs, {0: {}, 1: overdue, 3: {}})


def test_a_failure_fires_until_the_job_succeeds_or_is_paused(check):
    inputs = [
        *UP,
        *on_both_nodes("job_failed_keys", "0 3 0 0 3", name="nightly"),
        *on_both_nodes("job_last_run_failed", "0 0 0 1 1", name="nightly"),  # a run goes silent
        *on_both_nodes("job_paused", "0 0 0 0 1", name="nightly"),
        *on_both_nodes("job_paused", "1x4", name="hourly"),
        series("job_paused", "1x4", job="blog", name="nightly"),
    ]
    summary = "nightly has failed for {} key(s)."
    one, three = (firing("DistlockJobFailed", summary.format(n), name="nightly") for n in (1, 3))
    check(inputs, {0: {}, 1: three, 2: {}, 3: one, 4: {}})


def test_a_job_that_cannot_start_fires_unless_no_scheduler_does(check):
    inputs = [
        *UP,
        *on_both_nodes(SEEN, "0+60x6 360x9"),
        *on_both_nodes("job_cannot_start", "1 0 1x14", name="nightly"),
    ]
    summary = "No scheduler or beat can start nightly."
    stuck = firing("DistlockJobCannotStart", summary, name="nightly")
    check(inputs, {0: {}, 3: {}, 4: stuck, 10: NO_SCHEDULER})


def test_calls_that_have_waited_an_hour_fire_unless_their_job_is_paused(check):
    inputs = [
        *UP,
        *on_both_nodes("job_waiting_calls", "7x9", name="report"),
        *on_both_nodes("job_oldest_waiting_seconds", "3600+60x9", name="report"),
        *on_both_nodes("job_paused", "0x6 1", name="report"),
    ]
    summary = "7 call(s) of report wait, the oldest for over an hour."
    check(inputs, {5: {}, 6: firing("DistlockCallsWaiting", summary, name="report"), 7: {}})


def test_a_backend_is_down_if_any_node_cannot_reach_it_for_a_minute(check):
    inputs = [
        *UP,
        series("backend_up", "0 1 0 0 0 1", "a", alias="default"),
        series("backend_up", "1 1 1 1 0 1", "b", alias="default"),
        *on_both_nodes("backend_up", "1x5", alias="other"),
    ]
    summary = "{} node(s) cannot reach the lock backend default."
    one, two = (firing("DistlockBackendDown", summary.format(n), alias="default") for n in (1, 2))
    check(inputs, {0: {}, 2: {}, 3: one, 4: two, 5: {}})


def test_a_fallback_fires_after_five_minutes(check):
    inputs = [*UP, *on_both_nodes("backend_fallen_back", "0 1x5 0", alias="default")]
    summary = "The lock backend default has switched to its fallback."
    check(inputs, {5: {}, 6: firing("DistlockBackendFallenBack", summary, alias="default"), 7: {}})


def test_a_ledger_that_is_down_fires_nothing_about_what_is_unknown(check):
    inputs = [
        *on_both_nodes("ledger_up", "1 0x9 1x5"),
        *on_both_nodes(SEEN, "0 stale _x9 0 720+60x4"),  # the schedulers report after the ledger
        *on_both_nodes("job_overdue", "0 stale _x9 0x5", name="nightly"),
    ]
    down = firing("DistlockLedgerDown", "2 node(s) cannot reach the ledger.")
    check(inputs, {1: {}, 2: down, 10: down, 11: {}, 12: {}})


def test_one_node_that_can_reach_the_ledger_keeps_a_jobs_alert_firing(check):
    inputs = [
        series("ledger_up", "1 0 0", "a"),
        series("ledger_up", "1 1 1", "b"),
        series("job_overdue", "1 stale", "a", name="nightly"),
        series("job_overdue", "1 1 1", "b", name="nightly"),
    ]
    overdue = firing("DistlockJobOverdue", "nightly is overdue.", name="nightly")
    down = firing("DistlockLedgerDown", "1 node(s) cannot reach the ledger.")
    check(inputs, {0: overdue, 2: overdue | down})


def test_no_scheduler_fires_when_the_last_one_has_gone_silent(check):
    inputs = [*UP, *on_both_nodes(SEEN, "0 60x6 480"), series(SEEN, "0+60x8", job="blog")]
    check(inputs, {4: {}, 5: NO_SCHEDULER, 7: NO_SCHEDULER, 8: {}})


def test_no_scheduler_fires_until_the_first_one_starts(check):
    inputs = [*UP, *on_both_nodes(SEEN, "_x10 0x4 900")]  # a schedule is deployed at minute 10
    check(inputs, {9: {}, 11: {}, 12: NO_SCHEDULER, 14: NO_SCHEDULER, 15: {}})


def test_a_project_with_no_schedules_needs_no_scheduler(check):
    check([*UP, *on_both_nodes("job_overdue", "0x30", name="cron-line")], {5: {}, 30: {}})


def test_metrics_are_absent_once_every_node_is_silent(check):
    inputs = [series("ledger_up", "1 stale", "a"), series("ledger_up", "1x9 stale _x5 1", "b")]
    check(inputs, {9: {}, 14: {}, 15: firing("DistlockMetricsAbsent", ABSENT), 16: {}})


def test_another_project_does_not_hide_absent_metrics(check):
    inputs = [series("ledger_up", "1 stale"), series("ledger_up", "1x30", job="blog")]
    check(inputs, {5: {}, 30: firing("DistlockMetricsAbsent", ABSENT)})


def test_metrics_that_were_never_scraped_are_absent(check):
    check([], {4: {}, 5: {"DistlockMetricsAbsent": [({}, ABSENT)]}})
