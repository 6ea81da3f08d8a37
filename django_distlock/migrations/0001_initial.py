from django.db import migrations, models

import django_distlock.db.fields


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Guard",
            fields=[
                ("id", models.CharField(max_length=40, primary_key=True, serialize=False)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Job",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", django_distlock.db.fields.ExactCharField(max_length=255, unique=True)),
                ("paused", models.BooleanField(default=False)),
                ("nodes", models.JSONField(blank=True, default=list)),
                ("once_per", models.TextField(blank=True, editable=False)),
            ],
            options={
                "permissions": [
                    ("pause_job", "Can pause a job"),
                    ("resume_job", "Can resume a job"),
                    ("pin_job", "Can pin a job to nodes"),
                ],
                "default_permissions": ("view",),
            },
        ),
        migrations.CreateModel(
            name="LockRow",
            fields=[
                ("id", models.CharField(max_length=40, primary_key=True, serialize=False)),
                ("space", models.CharField(max_length=40)),
                ("claim", models.CharField(max_length=40)),
                ("label", models.TextField()),
                ("token", models.BigIntegerField()),
                ("granted", models.BigIntegerField()),
                ("expires", models.BigIntegerField()),
                ("revoked", models.BooleanField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="SwitchRow",
            fields=[
                ("id", models.CharField(max_length=40, primary_key=True, serialize=False)),
                ("epoch", models.BigIntegerField()),
                ("switched", models.BigIntegerField()),
                ("failed", models.BigIntegerField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="BeatEntry",
            fields=[
                ("id", models.CharField(max_length=40, primary_key=True, serialize=False)),
                ("name", models.TextField()),
                ("tick", models.BigIntegerField()),
                ("fired", models.BooleanField(default=False)),
                ("pending_since", models.BigIntegerField(null=True)),
                ("next_due", models.BigIntegerField(null=True)),
                ("seen_at", models.BigIntegerField()),
            ],
            options={
                "default_permissions": (),
                "indexes": [models.Index(fields=["pending_since"], name="distlock_beat_pending")],
            },
        ),
        migrations.CreateModel(
            name="Event",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "kind",
                    models.CharField(
                        choices=[
                            ("released", "Released"),
                            ("paused", "Paused"),
                            ("resumed", "Resumed"),
                            ("pinned", "Pinned"),
                            ("switched", "Switched"),
                        ],
                        max_length=10,
                    ),
                ),
                ("subject", models.TextField()),
                ("detail", models.TextField(blank=True)),
                ("actor", models.TextField()),
                ("reason", models.TextField(blank=True)),
                ("created_at", models.DateTimeField()),
                ("nonce", models.CharField(editable=False, max_length=40, null=True)),
                ("switch", models.CharField(editable=False, max_length=40, null=True)),
                ("epoch", models.BigIntegerField(editable=False, null=True)),
            ],
            options={
                "default_permissions": ("view",),
                "indexes": [models.Index(fields=["created_at"], name="distlock_event_created")],
                "constraints": [
                    models.UniqueConstraint(fields=("nonce",), name="distlock_event_nonce"),
                    models.UniqueConstraint(
                        fields=("switch", "epoch"), name="distlock_event_switch"
                    ),
                ],
            },
        ),
        migrations.CreateModel(
            name="LiveLock",
            fields=[],
            options={
                "permissions": [("release_livelock", "Can force the release of a lock")],
                "proxy": True,
                "default_permissions": ("view",),
                "indexes": [],
                "constraints": [],
            },
            bases=("django_distlock.lockrow",),
        ),
        migrations.CreateModel(
            name="Run",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("job", models.CharField(max_length=255)),
                ("key", models.TextField()),
                ("tick", models.DateTimeField(blank=True, null=True)),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("running", "Running"),
                            ("succeeded", "Succeeded"),
                            ("failed", "Failed"),
                            ("retried", "Retried"),
                            ("skipped", "Skipped"),
                            ("lost", "Lost"),
                            ("crashed", "Crashed"),
                        ],
                        max_length=10,
                    ),
                ),
                ("reason", models.TextField(blank=True)),
                ("node", models.CharField(max_length=255)),
                ("pid", models.IntegerField(default=0)),
                ("task_id", models.CharField(blank=True, max_length=255)),
                ("retries", models.IntegerField(default=0)),
                ("token", models.BigIntegerField(blank=True, null=True)),
                ("started_at", models.DateTimeField()),
                ("finished_at", models.DateTimeField(blank=True, null=True)),
                ("error", models.TextField(blank=True)),
                ("backend", models.CharField(editable=False, max_length=255)),
                ("claim", models.CharField(editable=False, max_length=40)),
                ("attempt", models.CharField(editable=False, max_length=64, null=True)),
                ("tick_claim", models.CharField(editable=False, max_length=40, null=True)),
                ("series", models.CharField(editable=False, max_length=40, null=True)),
                ("running_under", models.CharField(editable=False, max_length=40, null=True)),
                ("keep_until", models.DateTimeField(editable=False, null=True)),
            ],
            options={
                "default_permissions": ("view",),
                "indexes": [
                    models.Index(fields=["series", "started_at"], name="distlock_run_series"),
                    models.Index(fields=["running_under"], name="distlock_run_running"),
                    models.Index(fields=["task_id"], name="distlock_run_task"),
                    models.Index(fields=["started_at"], name="distlock_run_started"),
                    models.Index(fields=["job", "finished_at", "status"], name="distlock_run_job"),
                ],
                "constraints": [
                    models.UniqueConstraint(fields=("attempt",), name="distlock_run_attempt"),
                    models.UniqueConstraint(fields=("tick_claim",), name="distlock_run_tick"),
                ],
            },
        ),
        migrations.CreateModel(
            name="Waiter",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("lock_id", models.CharField(max_length=40)),
                ("claim", models.CharField(max_length=40)),
                ("label", models.TextField()),
                ("doorbell", models.CharField(max_length=63)),
                ("expires", models.BigIntegerField()),
            ],
            options={
                "default_permissions": (),
                "indexes": [models.Index(fields=["lock_id", "id"], name="distlock_waiter_queue")],
                "constraints": [
                    models.UniqueConstraint(fields=("claim",), name="distlock_waiter_claim")
                ],
            },
        ),
    ]
