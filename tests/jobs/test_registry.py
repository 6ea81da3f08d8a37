import gc

from django_distlock import single_instance
from django_distlock.jobs.registry import autodiscover, declared_jobs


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
