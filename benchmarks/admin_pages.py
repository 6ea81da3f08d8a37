"""Times the admin's pages on a throw-away PostgreSQL that holds a month of runs.

python -m benchmarks.admin_pages [--runs N]
"""

import argparse
import os
import time
from contextlib import closing
from datetime import timedelta
from statistics import median
from unittest.mock import patch

import django
from django.core.management import call_command
from django.db.backends.utils import CursorWrapper
from django.test import Client
from django.utils import timezone

from django_distlock import single_instance
from tests.admin.settings import ADMIN_SETTINGS
from tests.support.servers import Postgres, Servers
from tests.support.stores import use_settings

from . import ledger

# job-00 has 38% of the runs and job-49 a few hundred. job-01 and node "retired" stop halfway.
RUNS = """(
    SELECT n, now() - interval '30 days' * (1 - n::float / {runs}) AS at,
        'tickets:' || mod(n, 5000) AS key,
        'job-' || to_char(CASE WHEN j = 1 AND n > {runs} / 2 THEN 2 ELSE j END, 'FM00') AS job,
        CASE WHEN n < {runs} / 2 AND mod(n, 8) = 0 THEN 'retired'
            ELSE 'web-' || mod(n, 8) END AS node,
        CASE WHEN luck < 0.00002 THEN 'lost' WHEN luck < 0.02 THEN 'failed'
            WHEN luck < 0.5 THEN 'skipped' ELSE 'succeeded' END AS status
    FROM (
        SELECT n, random() AS luck, floor(power(51, random() ^ 1.8))::int - 1 AS j
        FROM setseed(0), generate_series(1, {runs}) n
    ) dice
) runs"""


def pages():
    from django_distlock.models import Failure, Job, Run

    old, day = Run.objects.order_by("pk")[200], timezone.now() - timedelta(days=20)
    month = f"started_at__year={day.year}&started_at__month={day.month}"
    yield from ("livelock/", "job/", "event/", "event/?q=nothing", "run/")
    yield f"job/{Job.objects.get(name='job-00').pk}/change/"
    job = f"job/{Job.objects.get(name=ledger.CUSTOMERS).pk}"
    for page in ("change", "failures", "failures/again", "failures/dismiss", "waiting/cancel"):
        yield f"{job}/{page}/"
    failure = Failure.objects.filter(job=ledger.CUSTOMERS).earliest("at")
    yield from (f"{job}/change/?p=20", f"{job}/failures/?after={failure.at + 1}-{failure.run_id}")
    yield from (f"run/{failure.run_id}/change/", f"job/run/{failure.run_id}/again/")
    yield from ("schedule/", "schedule/?q=report:42", f"schedule/?job={ledger.CUSTOMERS}")
    for query in (
        *("key=report:42", "schedule=report:42", "q=report:42", f"job={ledger.CUSTOMERS}"),
        *("job=job-00", "job=job-01", "job=job-49", "node=web-1", "node=retired", "node=none"),
        *("status=failed", "status=lost", "status=running", "status=crashed"),
        *("job=job-00&status=lost&node=web-1", "q=job-0&status=lost"),
        *(month, f"{month}&started_at__day={day.day}", f"p={old.pk}", f"job=job-00&p={old.pk}"),
        *("q=job-0", "q=job-01", "q=job-49", "q=tickets:42", "q=seats", "q=nothing"),
        *("q=job-49+web-1", "q=job-00+nothing"),
        *(f"q={old.task_id}", "q=nothing&status=lost", "q=nothing&job=job-00", f"q=seats&{month}"),
    ):
        yield f"run/?{query}"


def measure(runs):
    from django.contrib.auth.models import User

    from django_distlock.models import Event

    call_command("migrate", run_syncdb=True, verbosity=0)
    keys = runs // 10
    declare = single_instance(name=ledger.CUSTOMERS, key="report:{customer}", on_busy="requeue")
    _job = declare(lambda customer: None)  # so that its failures can be run again
    ledger.add_runs(RUNS.format(runs=runs - keys))
    ledger.add_customers(keys)
    some = "django_distlock_run WHERE mod(id, 200) = 0"
    ledger.insert(Event, some, kind="'paused'", subject="job", created_at="started_at")
    ledger.finish()
    client = Client()
    client.force_login(User.objects.create(username="operator", is_staff=True, is_superuser=True))
    print(f"{runs:,} runs, {keys:,} schedules; the median of 5 requests\n   ms  queries  page")
    execute = CursorWrapper.execute
    for page in pages():
        times = []
        for _ in range(5):
            # Not CaptureQueriesContext, which misses the package's own connections.
            with patch.object(CursorWrapper, "execute", autospec=True, side_effect=execute) as spy:
                started = time.perf_counter()
                assert client.get(f"/admin/django_distlock/{page}").status_code == 200, page
                times.append(time.perf_counter() - started)
        print(f"{median(times) * 1000:5.0f}  {spy.call_count:7}  {page}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=1_000_000)
    runs = parser.parse_args().runs
    if runs < 1000:
        parser.error("--runs must be at least 1000.")
    os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
    django.setup()
    with closing(Servers()) as servers:
        databases = {"default": servers.get(Postgres).database()}
        with use_settings({"DATABASES": databases, **ADMIN_SETTINGS}):
            measure(runs)


if __name__ == "__main__":
    main()
