from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("django_distlock", "0001_initial"),
    ]

    operations = [
        migrations.AddField(
            model_name="guard",
            name="version",
            field=models.BigIntegerField(null=True),
        ),
    ]
