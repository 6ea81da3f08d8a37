import time
from typing import Any

from django.db import migrations, models


def note_the_upgrade(apps: Any, editor: Any) -> None:
    rows = apps.get_model("django_distlock", "Housekeeping").objects.using(editor.connection.alias)
    rows.get_or_create(id=1, defaults={"since": time.time_ns() // 1000})  # MySQL may repeat this


class Migration(migrations.Migration):
    dependencies = [("django_distlock", "0007_scheduler")]

    operations = [
        migrations.AddField("schedulerrow", "started_at", models.BigIntegerField(default=0)),
        migrations.CreateModel(
            "Housekeeping",
            [
                ("id", models.IntegerField(primary_key=True, serialize=False)),
                ("since", models.BigIntegerField()),
                ("pruned_at", models.BigIntegerField(default=0)),
                ("import_errors", models.TextField()),
            ],
            options={"default_permissions": ()},
        ),
        migrations.RunPython(
            note_the_upgrade, migrations.RunPython.noop, hints={"model_name": "housekeeping"}
        ),
    ]
