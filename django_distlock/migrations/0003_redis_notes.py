from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("django_distlock", "0003_sqlite_leases"),
    ]

    operations = [
        migrations.CreateModel(
            name="RedisNote",
            fields=[
                ("id", models.CharField(max_length=40, primary_key=True, serialize=False)),
                ("expires", models.BigIntegerField(null=True)),
            ],
            options={
                "default_permissions": (),
            },
        ),
    ]
