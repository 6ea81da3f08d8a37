"""Different jobs that a default name or key has merged are skipped loudly. Copies stay quiet."""

import io
import logging
import runpy
import threading
import uuid

import pytest
from celery import Celery, Task
from django.core.management import call_command
from django.db import connection

from django_distlock import single_instance
from django_distlock.models import Run
from tests.support.app.models import Counter

one_store = pytest.mark.stores("sqlite")
two_stores = pytest.mark.stores("sqlite", "mariadb")

CENTURY = "36500d"


@pytest.fixture
def warnings(caplog):
    return lambda: [each.message for each in caplog.records if each.levelno >= logging.WARNING]


def run_locked(*args):
    stderr = io.StringIO()
    call_command("run_locked", *args, stdout=io.StringIO(), stderr=stderr)
    return stderr.getvalue()


@pytest.mark.parametrize("option", ["--once-per", "--min-interval"])
@two_stores
def test_two_cron_lines_with_one_command(store, option):
    sales, stock = ((option, CENTURY, "count", "--name", name) for name in ("sales", "stock"))
    assert [run_locked(*sales), run_locked(*sales)] == ["", ""]
    for text in (run_locked(*stock), Run.objects.latest("pk").reason):
        assert "A different command line took it" in text
        assert "--name" in text
    assert Run.objects.filter(status="succeeded").count() == 1
    assert "sales" not in str(list(Run.objects.values()))


@one_store
def test_lines_that_were_given_one_name_stay_quiet(store):
    line = ("--name", "count", "--once-per", CENTURY, "count", "--by")
    assert [run_locked(*line, "1"), run_locked(*line, "2"), Counter.read()] == ["", "", 1]


@one_store
def test_cron_gets_the_warning_once_and_exit_code_0(project):
    run_locked("--once-per", CENTURY, "count", "--by", "1")
    done = project.manage("run_locked", "--once-per", CENTURY, "count", "--by", "2")
    assert (done.returncode, done.stderr.count("A different command line")) == (0, 1)


@two_stores
def test_two_task_classes_that_inherit_one_run(store, warnings):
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
        assert (sales.apply().get(), sales.apply().get(), warnings()) == ("ran", None, [])
        assert stock.apply().get() is None
    [warning] = warnings()
    assert all(part in warning for part in ("'sales'", "'stock'", "name=", "key="))


def in_schema(schema, job):
    """Call `job` as django-tenants would, which keeps the schema on the connection."""
    connection.schema_name = schema
    try:
        return job()
    finally:
        del connection.schema_name


@pytest.mark.parametrize("option", ["once_per", "min_interval"])
@two_stores
def test_one_job_for_each_tenant(store, warnings, option):
    job = single_instance(name="job", **{option: CENTURY})(lambda: "ran")
    assert (in_schema("acme", job), in_schema("acme", job), warnings()) == ("ran", None, [])
    assert in_schema("café 🎟", job) is None
    [warning] = warnings()
    assert all(part in warning for part in ("'acme'", "'café 🎟'", "key="))


@one_store
def test_a_key_settles_it(store, warnings):
    def job(key):
        return single_instance(name="job", key=key, once_per=CENTURY, on_busy="skip")(lambda: 1)

    own, shared = job(lambda: connection.schema_name), job("for all tenants")
    assert [in_schema(name, each) for each in (own, shared) for name in "ab"] == [1, 1, 1, None]
    assert warnings() == []


@pytest.mark.parametrize("audit", [True, False])
@pytest.mark.stores("postgres", "redis", "zookeeper")
def test_a_lock_that_another_tenant_holds(store, warnings, audit):
    @single_instance(name="job", audit=audit)
    def job():
        for schema in ("acme", "globex"):
            other = threading.Thread(
                target=lambda s=schema: (in_schema(s, job), connection.close())
            )
            other.start()
            other.join()

    in_schema("acme", job)
    [warning] = warnings()
    assert "for schema 'acme', and this one is for schema 'globex'" in warning


@single_instance(once_per=CENTURY)
def report(kind):
    return kind


@one_store
def test_two_schedules_that_differ_only_in_their_arguments(store, warnings):
    assert (report("sales"), report(kind="sales"), warnings()) == ("sales", None, [])
    assert report("stock") is None
    [warning] = warnings()
    assert "arguments" in warning
    assert "sales" not in str(list(Run.objects.values()))


@one_store
def test_two_scripts_that_each_have_a_main(store, warnings, tmp_path):
    for name in ("sales.py", "stock.py"):
        (tmp_path / name).write_text(
            "from django_distlock import single_instance\n"
            f"@single_instance(once_per={CENTURY!r})\n"
            "def main(): pass\n"
            "main()\n"
        )
        runpy.run_path(str(tmp_path / name), run_name="__main__")
    [warning] = warnings()
    assert "for script 'sales.py', and this one is for script 'stock.py'" in warning


def test_functions_from_one_factory(warnings):
    def make(kind, name=f"job_{uuid.uuid4().hex}"):  # noqa: B008
        def job():
            return kind

        job.__qualname__ = name
        return single_instance(job)

    make("sales"), make("sales")
    assert warnings() == []
    make("stock"), make("staff")
    [warning] = warnings()
    assert "Different functions have the default name" in warning


def test_arguments_too_deep_to_fingerprint_do_not_stop_the_job(db):
    @single_instance(once_per="1h")
    def job(tree):
        return "ran"

    tree = []
    for _ in range(100_000):
        tree = [tree]
    assert job(tree) == "ran"
