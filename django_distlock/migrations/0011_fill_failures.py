"""A key whose last run had failed needs attention from the start."""

from datetime import datetime
from itertools import islice
from typing import Any

from django.db import migrations, models
from django.utils.timezone import get_default_timezone, is_naive, make_aware

from django_distlock.utils.text import digest


def fill(apps: Any, editor: Any) -> None:
    runs, failures, events = (
        apps.get_model("django_distlock", name).objects.using(editor.connection.alias)
        for name in ("Run", "Failure", "Event")
    )
    events.filter(kind="pinned", detail="to no node: unpinned").update(kind="unpinned", detail="")
    events.filter(kind="started", detail__startswith="on request").update(kind="requested")
    for event in events.filter(kind="switched"):
        events.filter(pk=event.pk).update(node=event.actor.rpartition(" (pid ")[0][:255])
    bad = ["failed", "crashed", "lost"]
    ended = runs.filter(finished_at__isnull=False, series__isnull=False)
    later = ended.filter(
        series=models.OuterRef("series"),
        started_at__gt=models.OuterRef("started_at"),
        status__in=[*bad, "succeeded"],
    )
    last = ended.filter(~models.Exists(later), status__in=bad)
    rows = last.values_list("series", "job", "pk", "finished_at")
    new = (failures.model(digest(s, ""), job, pk, _micros(at)) for s, job, pk, at in rows)
    while batch := list(islice(new, 500)):
        failures.bulk_create(batch, ignore_conflicts=True)


def _micros(at: datetime) -> int:
    return round((make_aware(at, get_default_timezone()) if is_naive(at) else at).timestamp() * 1e6)


class Migration(migrations.Migration):
    dependencies = [("django_distlock", "0010_failures")]

    operations = [
        migrations.RunPython(fill, migrations.RunPython.noop, hints={"model_name": "run"})
    ]
