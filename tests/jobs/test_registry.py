import gc
import weakref
from functools import partial

import pytest
from django.http import HttpResponse
from django.urls import path

from django_distlock import single_instance
from django_distlock.checks import check_jobs
from django_distlock.jobs.registry import autodiscover, declared_jobs
from tests.scheduler.conftest import site  # noqa: F401
from tests.support.waiting import wait_until


def test_a_job_is_listed_for_as_long_as_its_function_lives():
    first = single_instance(name="listed")(lambda: 1)
    second = single_instance(name="listed")(lambda: 2)
    assert declared_jobs()["listed"].function is second
    del second
    gc.collect()
    assert declared_jobs()["listed"].function is first
    del first
    gc.collect()
    assert "listed" not in declared_jobs()


def test_one_broken_tasks_module_does_not_hide_the_others(settings, tmp_path, monkeypatch):
    sources = {
        "broken_app": "raise RuntimeError('no queue')",
        "sound_app": "import django_distlock as d\nf = d.single_instance(name='found')(lambda: 1)",
    }
    for app, source in sources.items():
        (tmp_path / app).mkdir()
        (tmp_path / app / "tasks.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    settings.INSTALLED_APPS = [*settings.INSTALLED_APPS, *sources]
    assert {name: str(error) for name, error in autodiscover().items()} == {
        "broken_app.tasks": "no queue"
    }
    assert "found" in declared_jobs()


REGIONS = ("eu", "us", "asia")
LOOP = """
    for region in ("eu", "us", "asia"):
        single_instance(name=f"{prefix}-{region}")(lambda region=region: region)
"""


def make(region, **options):
    @single_instance(**{"schedule": "1h"} | options)
    def sync():
        return region

    return sync


@pytest.mark.stores("sqlite")
def test_a_scheduler_runs_each_job_of_a_loop(site):  # noqa: F811
    site.jobs("""
        import gc
        for region in ("eu", "us", "asia"):
            @single_instance(name=region, schedule="3650d")
            def sync(region=region):
                note(region)
        gc.collect()
    """)
    for region in REGIONS:
        site.miss_ticks(region, days=11000)
    site.scheduler()
    wait_until(lambda: {note.what for note in site.notes(None)} == set(REGIONS))


def test_scheduled_jobs_from_a_factory_are_all_kept(db):
    for region in REGIONS:
        make(region, name=f"sync-{region}")
    gc.collect()
    assert tuple(declared_jobs()[f"sync-{region}"].function() for region in REGIONS) == REGIONS
    assert check_jobs() == []


def test_jobs_that_a_loop_makes_at_start_up_can_be_found_by_name(settings, tmp_path, monkeypatch):
    (app := tmp_path / "looping_app").mkdir()
    (app / "apps.py").write_text(
        "from django.apps import AppConfig\n"
        "from django_distlock import single_instance\n"
        f"def declare(prefix):{LOOP}"
        "class Config(AppConfig):\n"
        "    name = 'looping_app'\n"
        "    def ready(self): declare('ready')\n"
    )
    (app / "tasks.py").write_text("from looping_app.apps import declare\ndeclare('tasks')")
    monkeypatch.syspath_prepend(tmp_path)
    settings.INSTALLED_APPS = [*settings.INSTALLED_APPS, "looping_app"]
    assert autodiscover() == {}
    gc.collect()
    names = {f"{prefix}-{region}" for prefix in ("ready", "tasks") for region in REGIONS}
    assert names <= set(declared_jobs())


made_by_views = weakref.WeakSet()


def view(request, number):
    for schedule in (None, "1h"):
        made_by_views.add(make(number, name=f"order-{number}", schedule=schedule))
    return HttpResponse()


urlpatterns = [path("<number>", view)]


def test_jobs_that_requests_make_are_not_kept(client, settings):
    settings.ROOT_URLCONF = __name__
    assert [client.get(f"/{number}").status_code for number in range(3)] == [200] * 3
    gc.collect()
    assert list(made_by_views) == []


def test_a_scheduled_job_that_is_made_again_and_again_does_not_pile_up():
    made = weakref.WeakSet(make("eu", name="again") for _ in range(20))
    gc.collect()
    assert (len(made), check_jobs()) == (2, [])


@pytest.mark.parametrize(
    "declare",
    [
        make,
        lambda region: make(region, name="sync"),
        lambda region: make("eu", key=region),
        lambda region: make("eu", schedule=3600 * (1 + REGIONS.index(region))),
        lambda region: single_instance(name="sync", schedule="1h")(partial(make, region)),
    ],
    ids=["default name", "one name", "own keys", "own schedules", "partial"],
)
def test_different_scheduled_jobs_with_one_name_are_an_error(declare):
    for region in REGIONS:
        declare(region)
    gc.collect()
    [error] = [message for message in check_jobs() if message.is_serious()]
    assert "only one of them would run" in error.msg
