import uuid

from django.db import migrations, models

import django_distlock.db.fields


class Migration(migrations.Migration):
    dependencies = [
        ("django_distlock", "0008_housekeeping"),
    ]

    operations = [
        migrations.AddField(
            model_name="call",
            name="arguments",
            field=models.TextField(default=""),
        ),
        migrations.AddField(
            model_name="call",
            name="failures",
            field=models.IntegerField(default=0),
        ),
        migrations.AddField(
            model_name="call",
            name="schedule",
            field=django_distlock.db.fields.ExactCharField(default="", max_length=255),
        ),
        migrations.AddField(
            model_name="call",
            name="zone",
            field=models.CharField(default="", max_length=64),
        ),
        migrations.AddField(
            model_name="run",
            name="schedule",
            field=django_distlock.db.fields.ExactCharField(
                default="", editable=False, max_length=255
            ),
        ),
        migrations.AddField(
            model_name="run",
            name="zone",
            field=models.CharField(default="", editable=False, max_length=64),
        ),
        migrations.AlterField(
            model_name="call",
            name="kind",
            field=models.CharField(
                choices=[
                    ("direct", "Direct"),
                    ("message", "Message"),
                    ("tick", "Tick"),
                    ("one-off", "One Off"),
                    ("by hand", "By Hand"),
                    ("backfill", "Backfill"),
                    ("cron line", "Cron Line"),
                ],
                max_length=10,
            ),
        ),
        migrations.AlterField(
            model_name="event",
            name="kind",
            field=models.CharField(
                choices=[
                    ("released", "Released"),
                    ("paused", "Paused"),
                    ("resumed", "Resumed"),
                    ("pinned", "Pinned"),
                    ("switched", "Switched"),
                    ("started", "Started"),
                    ("added", "Added"),
                    ("changed", "Changed"),
                    ("removed", "Removed"),
                ],
                max_length=10,
            ),
        ),
        migrations.AlterField(
            model_name="run",
            name="kind",
            field=models.CharField(
                choices=[
                    ("direct", "Direct"),
                    ("message", "Message"),
                    ("tick", "Tick"),
                    ("one-off", "One Off"),
                    ("by hand", "By Hand"),
                    ("backfill", "Backfill"),
                    ("cron line", "Cron Line"),
                ],
                default="direct",
                editable=False,
                max_length=10,
            ),
        ),
        migrations.CreateModel(
            name="Schedule",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", django_distlock.db.fields.ExactCharField(max_length=255, unique=True)),
                ("job", django_distlock.db.fields.ExactCharField(max_length=255)),
                ("when", models.CharField(max_length=1100)),
                ("args", models.JSONField(blank=True, default=list)),
                ("kwargs", models.JSONField(blank=True, default=dict)),
                ("timezone", models.CharField(blank=True, max_length=64)),
                ("enabled", models.BooleanField(default=True)),
                ("next_run", models.DateTimeField(editable=False, null=True)),
                ("fold", models.SmallIntegerField(default=0, editable=False)),
                ("handle", models.UUIDField(default=uuid.uuid4, editable=False)),
                ("shape", models.TextField(default="", editable=False)),
                ("ended_at", models.BigIntegerField(editable=False, null=True)),
            ],
            options={
                "indexes": [
                    models.Index(fields=["enabled", "next_run"], name="distlock_schedule_due"),
                    models.Index(
                        fields=["job", "enabled", "next_run"], name="distlock_schedule_job"
                    ),
                ],
            },
        ),
    ]
