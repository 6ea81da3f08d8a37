"""Every other way in, at a usual size and at ten times that, on each database."""

import asyncio
import logging
import random
import resource
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from datetime import timedelta
from functools import partial
from uuid import uuid4

from celery import Celery
from celery.contrib.testing.worker import start_worker
from django.core.management import call_command
from django.db import DatabaseError, connection, transaction
from django.test import Client, override_settings
from django.utils import timezone

from django_distlock import LockBusy, MultiLock, Semaphore, add_schedule, send_once, single_instance
from django_distlock.backends.holder import this_process
from django_distlock.jobs.arguments import Arguments
from django_distlock.jobs.ticks import to_micros
from django_distlock.models import Call, Event, Failure, Job, Run, Schedule
from django_distlock.operations import pruning
from django_distlock.operations.status import current_status
from django_distlock.runs import deaths, record
from django_distlock.utils.text import digest
from tests.admin.settings import ADMIN_SETTINGS
from tests.support.stores import VENDORS

from .admin_pages import pages
from .ledger import CUSTOMERS
from .rig import show
from .scheduler import project_for

app = Celery("ways", broker="memory://", set_as_current=False, fixups=[])
app.conf.update(broker_transport_options={"polling_interval": 0.002}, worker_prefetch_multiplier=0)


@app.task
@single_instance(name="task", key="task:{n}", on_busy="requeue")
def task(n):
    pass


@single_instance(name="async", key="async:{n}", on_busy="raise")
async def async_job(n):
    pass


@single_instance(name=CUSTOMERS, key="report:{customer}", on_busy="requeue")
def report(customer):
    pass


def ms(work, each=1):
    started = time.perf_counter()
    work()
    return (time.perf_counter() - started) * 1000 / each


def best(work, times=3):
    return min(ms(work) for _ in range(times))


def insert(model, rows):
    """Rows as dicts. The other fields get their defaults. It is far quicker than `bulk_create`."""
    rows, db = list(rows), transaction.get_connection()
    fields = [f for f in model._meta.fields if f.name in rows[0] or not f.primary_key]
    defaults = [f.get_db_prep_save(f.get_default(), db) for f in fields]
    given = [(place, f) for place, f in enumerate(fields) if f.name in rows[0]]

    def values(row):
        for place, field in given:
            value = row[field.name]
            defaults[place] = value if type(value) is str else field.get_db_prep_save(value, db)
        return tuple(defaults)

    into = f"{model._meta.db_table} ({', '.join(db.ops.quote_name(f.column) for f in fields)})"
    with transaction.atomic(), db.cursor() as cursor:
        if db.vendor == "postgresql":
            with cursor.copy(f"COPY {into} FROM STDIN") as copy:
                for row in rows:
                    copy.write_row(values(row))
        else:
            marks = ", ".join(["%s"] * len(fields))
            cursor.executemany(f"INSERT INTO {into} VALUES ({marks})", list(map(values, rows)))


def tasks(scale):
    count, done = 50 * scale, Run.objects.filter(job="task", status="succeeded")

    def work_off():
        with start_worker(app, perform_ping_check=False):
            while done.count() < 2 * count:
                time.sleep(0.05)

    first = ms(lambda: [send_once(task.s(n)) for n in range(count)], count)
    again = ms(lambda: [send_once(task.s(n)) for n in range(count)], count)
    for n in range(count):
        task.delay(n)
    work_off()
    for label, runs in (("send_once's task", slice(count)), ("a Celery task", slice(count, None))):
        starts = [run.started_at for run in done.order_by("pk")[runs]]
        yield f"{label}, 50", (starts[-1] - starts[0]).total_seconds() * 1000 / (count - 1)
    yield from {"send_once, 50 keys": first, "send_once again, 50 keys": again}.items()


def async_jobs(scale):
    async def together():
        await asyncio.gather(*map(async_job, range(20 * scale)))

    yield "an async job, 20 at once", best(lambda: asyncio.run(together()), 2) / (20 * scale)


def locks(scale):
    def refused(wait):
        with suppress(LockBusy), Semaphore("full", size, wait=wait):
            raise AssertionError("It was not full.")

    size = 10 * scale
    with ExitStack() as held:
        for _ in range(size):
            held.enter_context(Semaphore("full", size))
        yield "Semaphore of 10, refusal", best(partial(refused, 0))
        before = time.process_time()
        refused(1)
        yield "Semaphore of 10, CPU in a 1 s wait", (time.process_time() - before) * 1000
    several = MultiLock(map(str, range(size)))
    yield "MultiLock of 10", best(lambda: several.acquire().release())


def schedules(scale):
    def add(when):
        for n in range(count):
            add_schedule(f"report:{n}", report, when, args=[n], timezone="Europe/Paris")

    count = 50 * scale
    for label, when in (("new", "0 8 * * *"), ("same", "0 8 * * *"), ("changed", "0 9 * * *")):
        yield f"add_schedule, 50 {label}", ms(partial(add, when), count)


def recovery(scale, project):
    """The rows that a process of this host leaves, if it is killed in all of these runs."""
    count, now, runs, calls = 20 * scale, timezone.now(), [], []
    dead = {"machine": this_process().machine, "pid": 2**22 + 1, "lease": 30_000_000}
    dead |= {"status": "running", "backend": "default", "began": True}
    for n in range(count):
        key, claim = f"report:{n}", uuid4().hex
        both = {"job": "report", "key": key, "kind": "one-off", "task_id": claim, "number": 1}
        runs.append(both | dead | {"call_id": claim, "claim": claim, "nonce": claim})
        runs[-1] |= {"series": digest("report", key), "started_at": now}
        runs[-1] |= {"running_under": record.lock_index("default", [key])}
        calls.append(both | {"id": claim, "state": "running", "recover": 1})
        calls[-1] |= dict.fromkeys(("fired_at", "changed_at"), to_micros(now))
        calls[-1] |= {"arguments": Arguments([n]).to_json()}
    insert(Run, runs)
    insert(Call, calls)
    yield "recovery, finding 20 dead", ms(deaths.look, count)
    yield (
        "recovery, running 20 again",
        ms(partial(project.manage, "distlock", "scheduler", "--once", timeout=120), count),
    )
    assert Run.objects.filter(number=2, status="succeeded").count() == count


def fill(count):
    """A month of runs, spread as in `admin_pages`, and as many calls and schedules."""
    now, dice, shape = timezone.now(), random.Random(0), Arguments([1]).shape

    def run(n):
        job = f"job-{int(51 ** dice.random() ** 1.8) - 1:02}" if n % 10 else CUSTOMERS
        key = f"tickets:{n % 5000}" if n % 10 else f"report:{n // 10}"
        status = dice.choices(("failed", "skipped", "succeeded"), (2, 48, 50))[0]
        status, at = status if n % 20 else "failed", now - timedelta(28 * (1 - n / count))
        node = "retired" if n < count / 2 and n % 8 == 0 else f"web-{n % 8}"
        row = {"job": job, "key": key, "series": digest(job, key), "status": status, "node": node}
        row |= {"schedule": "" if n % 10 else key, "began": status != "skipped", "given": 1}
        row |= {"kind": "direct" if n % 10 else "tick", "tick": None if n % 10 else at}
        return row | {"started_at": at, "finished_at": at, "task_id": digest(n), "nonce": digest(n)}

    def call(n, run):
        at, waits = to_micros(run["started_at"]), n % 200 == 0
        row = {"id": run["nonce"], "job": run["job"], "key": run["key"], "kind": "tick"}
        row |= {"fired_at": at, "changed_at": at, "state": "waiting" if waits else "done"}
        return row | dict.fromkeys(("due_at", "expires_at"), 2**52 if waits else None)

    runs = list(map(run, range(count)))
    insert(Run, runs)
    insert(Call, map(call, range(count), runs))
    insert(Job, ({"name": name} for name in {each["job"] for each in runs}))
    paused = ({"subject": each["job"], "created_at": each["started_at"]} for each in runs[::200])
    insert(Event, (each | {"kind": "paused"} for each in paused))
    failed = Run.objects.filter(job=CUSTOMERS, status="failed").values_list("pk", "finished_at")
    keys = ({"id": digest(pk), "run_id": pk, "at": to_micros(at)} for pk, at in failed)
    insert(Failure, (each | {"job": CUSTOMERS} for each in keys))
    daily = {"job": CUSTOMERS, "when": "1d", "timezone": "UTC", "shape": shape}
    daily["next_run"] = now + timedelta(1)
    insert(Schedule, (daily | {"name": f"report:{n}", "args": [n]} for n in range(count)))
    analyze = {"postgresql": "VACUUM ANALYZE", "mysql": "ANALYZE TABLE"}.get(connection.vendor)
    for model in (Run, Call, Job, Event, Failure, Schedule) if analyze else ():
        with connection.cursor() as cursor:  # as their servers soon would. SQLite never does.
            cursor.execute(f"{analyze} {model._meta.db_table}")


def records(scale):
    if connection.vendor == "mysql":  # the tests' server is too small for a ledger of this size
        with connection.cursor() as cursor, suppress(DatabaseError):  # an older one refuses
            cursor.execute(f"SET GLOBAL innodb_buffer_pool_size = {256 << 20}")
            cursor.execute(f"SET GLOBAL innodb_log_file_size = {96 << 20}")
    fill(10_000 * scale)
    yield "status, 10,000 rows", best(current_status)
    with override_settings(**ADMIN_SETTINGS):
        yield from admin()
    with override_settings(DISTLOCK_RETENTION="14d"):
        yield "pruning, 10,000 rows", ms(lambda: list(pruning.prune()))
        yield "pruning, none to remove", ms(lambda: list(pruning.prune()))
    assert 4900 * scale < Run.objects.count() < 5100 * scale


def admin():
    """The slowest page of each kind."""
    from django.contrib.auth.models import User

    def get(page):
        assert client.get(f"/admin/django_distlock/{page}").status_code == 200, page

    call_command("migrate", run_syncdb=True, verbosity=0)
    client, slowest = Client(), defaultdict(float)
    client.force_login(User.objects.create(username=uuid4().hex, is_staff=True, is_superuser=True))
    for page in pages():
        model, rest = page.split("/", 1)
        kind = "search" if "q=" in rest else "filter" if rest[:1] == "?" else rest and "page"
        label = f"admin, {model} {kind or 'list'}"
        slowest[label] = max(slowest[label], best(partial(get, page), 2))
    return slowest.items()


def commands(project):
    def cpu(*args):
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        assert project.manage(*args).returncode == 0
        return (sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before) * 1000

    for label, apps, args in (
        ("without the app", [], ()),
        ("with the app", ["django_distlock"], ()),
        ("run_locked", ["django_distlock"], ("run_locked",)),
    ):
        project.configure(INSTALLED_APPS=apps)
        yield f"manage.py's CPU, {label}", min(cpu(*args, "diffsettings") for _ in range(3))


def ways(rig):
    print("\nEach way in: ms for one operation at the size given, at ten times that, and ratio")
    logging.disable(logging.ERROR)  # each death is logged
    for store in rig.stores(*VENDORS):
        for measure in (tasks, async_jobs, locks, schedules, recovery, records):
            figures = []
            for scale in (1, 10):
                with project_for(rig, store, "benchmarks.customers") as project:
                    given = (project,) if measure is recovery else ()
                    figures.append(dict(measure(scale, *given)))
            for label, small in figures[0].items():
                large = figures[1][label]
                show(
                    f"{store}, {label}".ljust(46), f"{small:8.1f} {large:8.1f} {large / small:6.1f}"
                )
        with project_for(rig, store, "benchmarks.customers") as project:
            for label, cost in commands(project):
                show(f"{store}, {label}".ljust(46), f"{cost:8.1f}")
    logging.disable(logging.NOTSET)
