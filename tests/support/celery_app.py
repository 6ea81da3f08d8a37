"""The Celery app of the tests' workers and beats. CELERY_* settings configure it."""

from celery import Celery

app = Celery("tests", set_as_current=False)
app.config_from_object("django.conf:settings", namespace="CELERY")
