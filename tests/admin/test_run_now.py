import pytest

from django_distlock import single_instance
from django_distlock.models import Call, Event, Job, Run
from django_distlock.operations import by_hand
from tests.scheduler.conftest import site  # noqa: F401
from tests.support.waiting import wait_until

from .pages import JOBS, links, submit, text


@pytest.mark.each_vendor
def test_a_request_is_stored_once_and_says_that_nobody_can_take_it(operator, monkeypatch):
    _job = single_instance(name="job", schedule="0 3 * * *")(lambda: None)
    client = operator("view_job", "run_job")
    page = client.get(JOBS)
    assert "0 3 * * * \N{MIDDLE DOT} next " in text(page)
    [url] = links(page, "Run now<")
    assert "No live scheduler or beat" in text(client.get(url))
    assert "which is still free. The regular call" in text(client.get(url))
    assert operator("view_job", "pause_job").post(url).status_code == 403
    assert not Call.objects.exists()

    done = text(client.post(url, {"reason": "Late."}, follow=True))
    assert "is requested. No live scheduler or beat" in done
    assert "already requested" in text(client.post(url, follow=True))
    with monkeypatch.context() as racing:
        racing.setattr(by_hand, "_last_request", lambda name: None)
        assert "already requested" in text(client.post(url, follow=True))
    assert (Call.objects.get().kind, Run.objects.count()) == ("by hand", 0)
    assert Event.objects.values_list("kind", "reason").get() == ("requested", "Late.")

    Call.objects.update(state="done")
    assert "already requested" in text(client.post(url, {"seen": 0}, follow=True))  # a double click
    assert "is requested" in text(submit(client, url))
    assert Call.objects.count() == 2


@pytest.mark.stores("sqlite")
def test_what_cannot_run_is_not_offered_and_is_refused(operator):
    _jobs = single_instance(name="paused")(lambda: 1), single_instance(name="needy")(lambda a: 1)
    Job.objects.bulk_create([Job(name="paused", paused=True), Job(name="cron")])
    client = operator()
    assert links(client.get(JOBS), "Run now<") == []
    for name, cause in {"paused": "is paused", "needy": "needs arg", "cron": "run_locked"}.items():
        url = f"{JOBS}{Job.objects.get(name=name).pk}/run/"
        assert cause in text(client.post(url, follow=True))
    assert (Call.objects.count(), Event.objects.count()) == (0, 0)


@pytest.mark.stores("postgres")
def test_a_scheduler_runs_the_request(operator, site):  # noqa: F811
    site.jobs("job = single_instance(name='job')(lambda: note('ran'))")
    site.scheduler("node-1")
    client = operator()
    [url] = wait_until(lambda: links(client.get(JOBS), "Run now<"))
    assert "is alive" not in text(client.post(url, follow=True))
    wait_until(Call.objects.filter(state="done").exists)
    assert [note.node for note in site.notes("ran")] == ["node-1"]
    Job.objects.update(nodes=["far"])
    assert "only on far, where no scheduler is alive" in text(client.get(url))
