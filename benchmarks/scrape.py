"""The cost of the monitoring views, beside a month of runs."""

import time
from contextlib import closing
from unittest.mock import patch

from django.db import connection
from django.db.backends.utils import CursorWrapper
from django.test import RequestFactory, override_settings

from django_distlock import views
from django_distlock.operations import health

from .rig import show, spread

# Of every three calls two are skips, as on three nodes. job-0 has 7% of them. job-1 never succeeds,
# job-2 is only ever skipped, and job-3 is pinned.
FILL = """
SELECT setseed(0);
INSERT INTO django_distlock_run (job, key, status, reason, error, node, pid, task_id, retries,
    started_at, finished_at, backend, claim, kind, origin, began, dropped, prefix,
    locks, lease, machine, cause, found_dead)
SELECT 'job-' || j, 'job-' || j,
    CASE WHEN j = 2 OR luck < 0.66 THEN 'skipped' WHEN j = 1 OR luck < 0.67 THEN 'failed'
        ELSE 'succeeded' END,
    'The tick was taken by web-1 (pid 4242).', '', 'web-' || mod(n, 3), 4242, md5(n::text), 0,
    at, at + interval '1 s', 'default', md5('c' || n),
    'direct', '', j <> 2 AND luck >= 0.66, false, 'distlock', '', 0, '', '', false
FROM (
    SELECT n, random() AS luck, floor(200 * random() ^ 2) AS j,
        now() - interval '30 days' * (1 - n / 1e6) AS at
    FROM generate_series(1, 1000000) n
) dice;
INSERT INTO django_distlock_job (name, paused, nodes, once_per)
SELECT DISTINCT job, false, CASE job WHEN 'job-3' THEN '["web-*"]' ELSE '[]' END::jsonb, '60'
FROM django_distlock_run
"""


def scrape(rig):
    print("\nThe monitoring views, with 200 jobs and a million runs: ms, and queries")
    request = RequestFactory().get("/", headers={"Authorization": "Bearer token"})

    def metrics():
        assert views.metrics(request).content.count(b"distlock_job_paused{") == 200

    def fresh_health():
        health._forget()
        assert views.health(request).status_code == 200

    for name in rig.stores("postgres"):
        with rig.nodes(name, 0), override_settings(DISTLOCK_METRICS_TOKEN="token"):
            with closing(connection.cursor()) as cursor:
                cursor.execute(FILL)
                cursor.execute("VACUUM ANALYZE")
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
