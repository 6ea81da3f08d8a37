from celery import shared_task
from django.db import transaction

from django_distlock import single_instance

from ..peers import lock
from ..selling import sell


@shared_task(name="ours", acks_late=True, reject_on_worker_lost=True)
@single_instance(key="tickets:{event_id}", wait=30, on_busy="requeue", atomic=True, recover=2)
def ours(event_id):
    sell()


@shared_task(name="theirs", acks_late=True, reject_on_worker_lost=True)
def theirs(library):
    with lock(library), transaction.atomic():
        sell()
