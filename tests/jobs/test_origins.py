"""A job with no key skips only a duplicate. Different work takes its turn, or fails aloud."""

import asyncio
import io
import logging
import runpy
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from threading import Event

import pytest
from celery import Celery, Task
from django.core.management import BaseCommand, CommandError, call_command
from django.db import connection
from django.utils.functional import SimpleLazyObject

from django_distlock import LockBusy, LockError, single_instance
from django_distlock.models import Job, Run
from django_distlock.runs import job_run
from django_distlock.testing import held
from tests.support.app.models import Counter
from tests.support.locks import wait_for_waiters
from tests.support.waiting import TIMEOUT

from .test_run import statuses

one_store = pytest.mark.stores("sqlite")
each_limit = pytest.mark.parametrize("option", ["once_per", "min_interval"])

CENTURY = "36500d"
NOON = datetime(2030, 1, 1, 12, tzinfo=timezone.utc)


@pytest.fixture
def alarms(caplog):
    """The levels of what we have logged above INFO."""
    return lambda: [
        each.levelname
        for each in caplog.records
        if each.name == "django_distlock" and each.levelno > logging.INFO
    ]


def echo(**options):
    return single_instance(name="job", **options)(lambda value=None: "ran")


def in_schema(schema, job, *args):
    """Call `job` as django-tenants would, which keeps the schema on the connection."""
    connection.schema_name = schema
    try:
        return job(*args)
    finally:
        del connection.schema_name


def different_work():
    return pytest.raises(LockError, match=r"its own key=.*constant key=")


# The other call has the tick, or the min_interval


@each_limit
@pytest.mark.each_vendor
def test_a_copy_is_skipped_quietly_and_other_arguments_fail(store, alarms, option):
    job = echo(**{option: CENTURY})
    assert (job("sales"), job(value="sales"), alarms()) == ("ran", None, [])
    with different_work() as raised:
        job("stock")
    assert (statuses(), alarms()) == (["succeeded", "skipped", "failed"], ["ERROR"])
    assert str(raised.value) in Run.objects.latest("pk").reason
    assert "sales" not in str(list(Run.objects.values()))


@one_store
def test_an_async_job_fails_alike(store, alarms):
    @single_instance(once_per=CENTURY)
    async def job(kind):
        return kind

    assert [asyncio.run(job("sales")) for _ in range(2)] == ["sales", None]
    with different_work():
        asyncio.run(job("stock"))
    assert (statuses(), alarms()) == (["succeeded", "skipped", "failed"], ["ERROR"])


@pytest.mark.parametrize(
    ("value", "same", "other"),
    [
        ("a", "a", "A"),
        (1, 1.0, True),
        (None, None, ""),
        ({"a": [1], "b": 2}, {"b": 2, "a": (1,)}, {"a": [2], "b": 2}),
        ({1, 9}, {9, 1}, {1}),
        (date(2030, 1, 1), date(2030, 1, 1), date(2030, 1, 2)),
        (NOON, NOON.astimezone(timezone(timedelta(hours=9))), NOON.replace(microsecond=1)),
        (uuid.UUID(int=1), uuid.UUID(int=1), uuid.UUID(int=2)),
        (Decimal("1.5"), Decimal("1.50"), Decimal("1.51")),
        (Counter(pk=1, name="a"), Counter(pk=1, name="b"), Counter(pk=2, name="a")),
        (Counter(pk=1), Counter(pk=1), Job(pk=1)),
        ([object(), 1], None, [object(), 2]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_each_kind_of_value(db, alarms, value, same, other):
    job = echo(once_per=CENTURY)
    assert job(value) == "ran"
    if same is not None or value is None:
        assert (job(same), alarms()) == (None, [])
    with different_work():
        job(other)


def test_a_default_is_the_same_as_its_value(db, alarms):
    @single_instance(once_per=CENTURY)
    def job(since=NOON, missing=object()):  # noqa: B008
        return "ran"

    assert (job(), job(NOON), alarms()) == ("ran", None, [])


def deep():
    tree = []
    for _ in range(10_000):
        tree = [tree]
    return tree


def circular():
    parent = {}
    parent["children"] = [{"parent": parent} for _ in range(9)]
    return parent


@pytest.mark.parametrize(
    "make", [object, Counter, lambda: SimpleLazyObject(pytest.fail), deep, circular]
)
def test_calls_that_cannot_be_compared_are_skipped_with_a_warning(db, alarms, make):
    job = echo(once_per=CENTURY)
    assert (job(make()), job(make()), alarms()) == ("ran", None, ["WARNING"])
    assert "cannot be compared" in Run.objects.get(status="skipped").reason


def test_self_counts_by_its_class(db, alarms):
    class Report:
        @single_instance(once_per=CENTURY)
        def run(self):
            return "ran"

    class Stock(Report): ...

    assert (Report().run(), Report().run(), alarms()) == ("ran", None, [])
    with different_work():
        Stock().run()


def test_two_task_classes_that_inherit_one_run(db, alarms):
    class Report(Task):
        @single_instance(once_per=CENTURY)
        def run(self):
            return "ran"

    class Sales(Report):
        name = "sales"

    class Stock(Report):
        name = "stock"

    with Celery(set_as_current=False, fixups=[], broker="memory://") as app:
        sales, stock = app.register_task(Sales()), app.register_task(Stock())
        assert (sales.apply().get(), sales.apply().get(), alarms()) == ("ran", None, [])
        with different_work():
            stock.apply().get()
    assert statuses() == ["succeeded", "skipped", "failed"]


def test_djangos_own_options_do_not_count(db, alarms):
    class Command(BaseCommand):
        def add_arguments(self, parser):
            parser.add_argument("kind")

        @single_instance(once_per=CENTURY)
        def handle(self, **options): ...

    call_command(Command(), "sales")
    call_command(Command(), "sales", "--no-color", verbosity=2, stdout=io.StringIO())
    assert (statuses(), alarms()) == (["succeeded", "skipped"], [])
    with different_work():
        call_command(Command(), "stock")


@one_store
def test_each_tenant_is_different_work(store, alarms):
    job = echo(once_per=CENTURY)
    assert (in_schema("acme", job), in_schema("acme", job), alarms()) == ("ran", None, [])
    with different_work():
        in_schema("café 🎟", job)


def test_functions_from_one_factory(db, alarms):
    def make(kind):
        @single_instance(once_per=CENTURY)
        def job():
            return kind

        return job

    assert (make("sales")(), make("sales")(), alarms()) == ("sales", None, [])
    with different_work():
        make("stock")()


def test_two_scripts_that_each_have_a_main(db, tmp_path):
    def run(name):
        (tmp_path / name).write_text(
            "from django_distlock import single_instance\n"
            f"@single_instance(once_per={CENTURY!r})\n"
            "def main(): pass\n"
            "main()\n"
        )
        runpy.run_path(str(tmp_path / name), run_name="__main__")

    run("sales.py")
    run("sales.py")
    with different_work():
        run("stock.py")


@pytest.mark.parametrize("fix", [{"key": "one"}, {"on_busy": "skip"}], ids=str)
def test_calls_that_are_said_to_be_one_job_stay_quiet(db, alarms, fix):
    job = echo(once_per=CENTURY, **fix)
    assert (job("sales"), job("stock"), job(object()), alarms()) == ("ran", None, None, [])


def test_a_key_gives_each_its_own_tick(db, alarms):
    job = echo(once_per=CENTURY, key="{value}", on_busy="skip")
    assert (job("sales"), job("stock"), job("stock"), alarms()) == ("ran", "ran", None, [])


def run_locked(*args):
    stderr = io.StringIO()
    call_command("run_locked", *args, stdout=io.StringIO(), stderr=stderr)
    return stderr.getvalue()


@pytest.mark.parametrize("option", ["--once-per", "--min-interval"])
@one_store
def test_two_cron_lines_with_one_command(store, option):
    sales, stock = ((option, CENTURY, "count", "--name", name) for name in ("sales", "stock"))
    assert [run_locked(*sales), run_locked(*sales, "-v", "2", "--no-color")] == ["", ""]
    with pytest.raises(CommandError, match="its own --name"):
        run_locked(*stock)
    assert statuses() == ["succeeded", "skipped", "failed"]
    assert "sales" not in str(list(Run.objects.values()))


@one_store
def test_lines_that_were_given_one_name_stay_quiet(store):
    line = ("--name", "count", "--once-per", CENTURY, "count", "--by")
    assert [run_locked(*line, "1"), run_locked(*line, "2"), Counter.read()] == ["", "", 1]


@one_store
def test_cron_gets_a_failure_and_its_cause(project):
    run_locked("--once-per", CENTURY, "count", "--by", "1")
    done = project.manage("run_locked", "--once-per", CENTURY, "count", "--by", "2")
    assert done.returncode != 0
    assert "its own --name" in done.stderr
    assert "Traceback" not in done.stderr


# The other call has the lock


@contextmanager
def running(first, **options):
    """Yield a job, and a way to call it on a thread, while `job(first)` runs on another."""
    began, finish = Event(), Event()

    @single_instance(name="job", **options)
    def job(value):
        if not began.is_set():
            began.set()
            finish.wait(TIMEOUT)
        return value

    def call(function, *args):
        try:
            return function(*args)
        finally:
            connection.close()

    with ThreadPoolExecutor(3) as threads:
        holder = threads.submit(call, job, first)
        assert began.wait(TIMEOUT)
        try:
            yield job, lambda *words: threads.submit(call, *words)
        finally:
            finish.set()
    assert holder.result() == first


@pytest.mark.stores("sqlite", "postgres", "mariadb", "redis", "zookeeper")
def test_a_copy_is_skipped_and_other_work_takes_its_turn(store, alarms):
    with running(1) as (job, start):
        assert job(1) is None
        other_customer = start(job, 2)
        wait_for_waiters("job", 1)
        other_tenant = start(in_schema, "acme", job, 1)
        wait_for_waiters("job", 2)
    assert (other_customer.result(), other_tenant.result(), alarms()) == (2, 1, [])


@one_store
def test_an_unaudited_call_that_cannot_be_compared_takes_its_turn(store):
    value = object()
    with running(value, audit=False) as (job, start):
        turn = start(job, value)
        wait_for_waiters("job", 1)
    assert turn.result() is value


@one_store
def test_other_work_waits_for_a_permit(store):
    with running(1, limit=1) as (job, start):
        assert job(1) is None
        turn = start(job, 2)
        wait_for_waiters("distlock:permit:1:job", 1)
    assert turn.result() == 2


@one_store
def test_async_calls_take_turns(store):
    @single_instance(name="job")
    async def job(customer):
        if customer == 1:
            began.set()
            await asyncio.to_thread(wait_for_waiters, "job", 2)
        return customer

    async def main():
        first = asyncio.ensure_future(job(1))
        await began.wait()
        return [await job(1), *await asyncio.gather(first, job(2), job(3))]

    began = asyncio.Event()
    assert asyncio.run(main()) == [None, 1, 2, 3]


@pytest.mark.parametrize(("wait", "turn_wait"), [(0, 0.1), (0.1, 3600)])
@one_store
def test_a_turn_that_does_not_come_raises(store, monkeypatch, wait, turn_wait):
    monkeypatch.setattr(job_run, "TURN_WAIT", turn_wait)
    with running(1, wait=wait) as (job, _):
        assert job(1) is None
        with pytest.raises(LockBusy, match="different work"):
            job(2)


@pytest.mark.parametrize("fix", [{"key": "one"}, {"on_busy": "skip"}], ids=str)
@one_store
def test_one_job_does_not_wait(store, alarms, fix):
    with running(1, **fix) as (job, _):
        assert (job(2), alarms()) == (None, [])


def test_a_holder_that_is_no_job_is_not_waited_for(db):
    with held("job"):
        assert echo()(1) is None


# Failures


@pytest.mark.parametrize("audit", [True, False])
@one_store
def test_each_failed_run_logs_one_error_though_its_caller_catches_it(store, alarms, caplog, audit):
    @single_instance(audit=audit)
    def job():
        raise KeyError("the cause")

    @single_instance(audit=audit)
    async def coroutine():
        raise KeyError("the cause")

    for call in (job, lambda: asyncio.run(coroutine())):
        with suppress(KeyError):
            call()
    assert alarms() == ["ERROR", "ERROR"]
    assert all("the cause" in each.message and each.exc_info for each in caplog.records)


@each_limit
def test_a_callers_retry_of_a_failed_tick_is_skipped_with_a_warning(db, alarms, caplog, option):
    job = single_instance(name="job", **{option: CENTURY})(lambda: 1 / 0)
    for _ in range(3):  # as tenacity and huey do
        with suppress(ZeroDivisionError):
            job()
            break
    assert (statuses(), alarms()) == (["failed", "skipped"], ["ERROR", "WARNING"])
    assert "That run failed" in caplog.records[-1].message
