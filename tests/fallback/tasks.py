import time

from celery import shared_task

from django_distlock import single_instance


@shared_task
@single_instance(once_per=1)
def tick():
    time.sleep(0.5)  # so that ticks which come back together meet


@shared_task
@single_instance(wait=60)
def patient():
    return "ran"


@shared_task
def undecorated():
    return "ran"
