from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("django_distlock", "0006_remove_owed_runs")]

    operations = [
        migrations.AddField("call", "handed_over", models.IntegerField(default=0)),
        migrations.AddField(
            "run", "child", models.CharField(default="", editable=False, max_length=16)
        ),
        migrations.AddField("run", "output", models.TextField(blank=True)),
        migrations.AlterField(
            "schedulerrow",
            "kind",
            models.CharField(
                choices=[("scheduler", "Scheduler"), ("beat", "Beat"), ("once", "Once")],
                max_length=10,
            ),
        ),
    ]
