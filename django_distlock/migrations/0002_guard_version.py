from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("django_distlock", "0001_initial"),
    ]

    operations = [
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
    ]
