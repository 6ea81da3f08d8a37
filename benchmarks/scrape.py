"""The cost of the monitoring views, beside a month of runs."""

import time
from unittest.mock import patch

from django.db.backends.utils import CursorWrapper
from django.test import RequestFactory, override_settings

from django_distlock import views
from django_distlock.operations import health

from . import ledger
from .rig import show, spread

# Of every three calls two are skips, as on three nodes. job-0 has 7% of them. job-1 never succeeds,
# job-2 is only ever skipped, and job-3 is pinned.
RUNS = """(
    SELECT n, 'job-' || j AS job, 'job-' || j AS key, 'web-' || mod(n, 3) AS node,
        CASE WHEN j = 2 OR luck < 0.66 THEN 'skipped' WHEN j = 1 OR luck < 0.67 THEN 'failed'
            ELSE 'succeeded' END AS status,
        now() - interval '30 days' * (1 - n::float / {runs}) AS at
    FROM (
        SELECT n, random() AS luck, floor(199 * random() ^ 2) AS j
        FROM setseed(0), generate_series(1, {runs}) n
    ) dice
) runs"""


def scrape(rig, runs=1_000_000):
    keys = runs // 10
    print(f"\nThe monitoring views: 200 jobs, {runs:,} runs and {keys:,} keys. ms, and queries")
    request = RequestFactory().get("/", headers={"Authorization": "Bearer token"})

    def metrics():
        assert views.metrics(request).content.count(b"distlock_job_paused{") == 200

    def fresh_health():
        health._forget()
        assert views.health(request).status_code == 200

    for name in rig.stores("postgres"):
        with rig.nodes(name, 0), override_settings(DISTLOCK_METRICS_TOKEN="token"):
            ledger.add_runs(RUNS.format(runs=runs - keys))
            ledger.add_customers(keys)
            ledger.finish()
            for label, view in (("metrics", metrics), ("health", fresh_health)):
                times = rig.alternate({label: lambda view=view: _milliseconds(view)})[label]
                execute = CursorWrapper.execute
                with patch.object(
                    CursorWrapper, "execute", autospec=True, side_effect=execute
                ) as spy:
                    view()
                show(label, spread(times, 1), spy.call_count if view is metrics else "")


def _milliseconds(call):
    started = time.perf_counter()
    call()
    return (time.perf_counter() - started) * 1000
