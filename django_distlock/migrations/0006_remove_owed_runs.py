from django.db import migrations


class Migration(migrations.Migration):
    dependencies = [("django_distlock", "0005_fill_calls")]

    operations = [migrations.DeleteModel("OwedRun"), migrations.DeleteModel("WaitingMessage")]
