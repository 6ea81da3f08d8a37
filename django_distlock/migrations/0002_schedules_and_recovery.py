from django.db import migrations, models

import django_distlock.db.fields


class Migration(migrations.Migration):
    dependencies = [
        ("django_distlock", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="OwedRun",
            fields=[
                ("id", models.CharField(max_length=40, primary_key=True, serialize=False)),
                (
                    "kind",
                    models.CharField(
                        choices=[
                            ("tick", "Tick"),
                            ("by hand", "By Hand"),
                            ("recovery", "Recovery"),
                        ],
                        max_length=10,
                    ),
                ),
                (
                    "route",
                    models.CharField(
                        choices=[("job", "Job"), ("message", "Message"), ("command", "Command")],
                        max_length=10,
                    ),
                ),
                ("job", django_distlock.db.fields.ExactCharField(max_length=255)),
                ("key", models.TextField()),
                ("task_id", models.CharField(max_length=255)),
                ("retries", models.IntegerField(default=0)),
                ("fired_at", models.BigIntegerField()),
                ("not_before", models.BigIntegerField(default=0)),
                ("expires", models.BigIntegerField()),
                ("tries", models.IntegerField(default=0)),
                ("reason", models.TextField()),
                ("attempt", models.CharField(max_length=64)),
                ("message", models.TextField()),
                ("budget", models.IntegerField(default=0)),
                ("crashes", models.IntegerField(default=0)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="SchedulerRow",
            fields=[
                ("id", models.CharField(max_length=40, primary_key=True, serialize=False)),
                (
                    "kind",
                    models.CharField(
                        choices=[("scheduler", "Scheduler"), ("beat", "Beat")], max_length=10
                    ),
                ),
                ("node", models.CharField(max_length=255)),
                ("pid", models.IntegerField()),
                ("jobs", models.JSONField()),
                ("seen_at", models.BigIntegerField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="WaitingMessage",
            fields=[
                ("id", models.CharField(max_length=40, primary_key=True, serialize=False)),
                ("task_id", models.CharField(max_length=255)),
                ("expires", models.BigIntegerField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.AlterModelOptions(
            name="job",
            options={
                "default_permissions": ("view",),
                "permissions": [
                    ("pause_job", "Can pause a job"),
                    ("resume_job", "Can resume a job"),
                    ("pin_job", "Can pin a job to nodes"),
                    ("run_job", "Can run a job now"),
                ],
            },
        ),
        migrations.AddField(
            model_name="beatentry",
            name="schedule",
            field=models.TextField(null=True),
        ),
        migrations.AddField(
            model_name="beatentry",
            name="signature",
            field=models.CharField(max_length=40, null=True),
        ),
        migrations.AddField(
            model_name="guard",
            name="version",
            field=models.BigIntegerField(null=True),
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
                ],
                max_length=10,
            ),
        ),
    ]
