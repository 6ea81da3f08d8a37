"""Uses every door once, under whatever settings the project has, and prints the ledger."""

import json
from datetime import timedelta

import django
from celery import Celery
from django.apps import apps
from django.conf import settings
from django.contrib.auth import get_user_model
from django.core.management import call_command
from django.test import Client

from django_distlock import Lock, single_instance, transaction_lock


class Replica:
    """Reads go to a database without tables, as to a replica that is far behind."""

    def db_for_read(self, model, **hints):
        return "other" if model._meta.app_label == "django_distlock" else "default"

    def allow_migrate(self, db, app_label, **hints):
        return db == "default"


class OwnDatabase:
    def allow_migrate(self, db, app_label, **hints):
        return (db == "other") == (app_label == "django_distlock")


@single_instance(name="report", once_per="0 0 1 1 *", min_interval=1, atomic=True)
def report():
    pass


def use_the_admin(job):
    client, app = Client(), "/admin/django_distlock"
    users = get_user_model().objects
    client.force_login(users.create(email="ops@example.com", is_superuser=True))
    assert client.post(f"{app}/job/{job.pk}/resume/").status_code == 302
    for page in ("livelock", "job", "run", "event"):
        assert client.get(f"{app}/{page}/").status_code == 200


def main():
    django.setup()
    from django_distlock.beat import Scheduler
    from django_distlock.models import BeatEntry, Event, Job, Run

    using = getattr(settings, "DISTLOCK_DATABASE", "default")
    call_command("check", fail_level="WARNING")
    call_command("makemigrations", "django_distlock", check=True, dry_run=True)
    for database in settings.DATABASES:
        call_command("migrate", database=database, run_syncdb=True, verbosity=0)
    report()
    report()
    with Lock("a") as lease, lease.atomic(using=using), transaction_lock("b", using=using):
        call_command("distlock", "list")
    app = Celery(broker="memory://", fixups=[])
    entry = {"task": "report", "schedule": 60, "last_run_at": app.now() - timedelta(seconds=61)}
    app.conf.update(beat_schedule={"report": entry}, result_expires=None)
    Scheduler(app=app).tick()
    call_command("run_locked", "--once-per", "1d", "check")
    for command in ("history", "status", "pause report", "prune"):
        call_command("distlock", *command.split())
    if apps.is_installed("django.contrib.admin"):
        use_the_admin(Job.objects.using(using).get(name="report"))
    ledger = {
        "runs": Run.objects.values_list("status", flat=True),
        "actors": Event.objects.values_list("actor", flat=True),
        "fired": BeatEntry.objects.values_list("fired", flat=True),
    }
    print(
        json.dumps({name: list(rows.using(using).order_by("pk")) for name, rows in ledger.items()})
    )


if __name__ == "__main__":
    main()
