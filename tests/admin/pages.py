"""Addresses, rows to show, and what a page says."""

import re
from datetime import timedelta
from html import unescape

from django.utils import timezone
from django.utils.html import strip_tags

from django_distlock.models import Job, Run
from django_distlock.runs import failed_keys
from django_distlock.utils.text import digest

APP = "/admin/django_distlock/"
LOCKS, JOBS, RUNS, EVENTS = (f"{APP}{model}/" for model in ("livelock", "job", "run", "event"))
SCHEDULES = f"{APP}schedule/"
HTML = "<script>alert(1)</script>"


def text(response):
    assert response.status_code == 200
    return " ".join(unescape(strip_tags(response.text)).split())


def links(response, label):
    return [unescape(url) for url in re.findall(rf'href="([^"]*)"[^>]*>{label}', response.text)]


def submit(client, url, **data):
    """Open a form and send it, with its hidden fields."""
    form = client.get(url).context["form"]
    hidden = {each.name: each.value() for each in form.hidden_fields() if each.value() is not None}
    return client.post(url, hidden | data, follow=True)


def job_url(name):
    return f"{JOBS}{Job.objects.get(name=name).pk}/change/"


def listed(client, url=RUNS, **query):
    return list(client.get(url, query).context["cl"].result_list)


def add_run(job="report", status="succeeded", *, ago=0, took=1, **fields):
    started = timezone.now() - timedelta(seconds=ago)
    fields = {"key": job, "node": "web-1", "started_at": started} | fields
    ended = None if status == "running" else fields["started_at"] + timedelta(seconds=took)
    fields.setdefault("series", digest(job, fields["key"]))
    run = Run.objects.create(job=job, status=status, finished_at=ended, **fields)
    (failed_keys.clear if status == "succeeded" else failed_keys.note)(run)
    return run
