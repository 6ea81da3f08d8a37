"""Jobs that misbehave on purpose, so that `make admin` has something to show."""

import random
import time

from django.core.cache import cache

from django_distlock import checkpoint, current_run, single_instance

from .optional_celery import shared_task

SUPPLIERS = ("drinks", "posters", "shirts")


@shared_task
@single_instance(key="stock:{supplier}", on_busy="requeue")
def sync_stock(supplier: str) -> None:
    """It fails for one supplier, and works if someone runs it again."""
    time.sleep(random.uniform(0.2, 0.6))
    if supplier == "posters" and _is_first_try():
        raise ConnectionError("The supplier's stock feed did not answer.")


@shared_task
@single_instance(retries=3, retry_delay="5m")
def send_newsletter() -> None:
    """It fails at first, and its retry waits long enough to be cancelled."""
    if _is_first_try():
        raise ConnectionError("The mail service asks us to slow down.")


@shared_task
@single_instance(keys=["export:invoices", "export:orders"], wait=20, on_busy="requeue")
def export_orders(everything: bool = False) -> None:
    """With `everything`, it hangs until someone force-releases one of its locks."""
    while everything:
        checkpoint()
        time.sleep(0.2)


@shared_task
@single_instance
def rebuild_search_index() -> None:
    """It works, so it is the one to pause or pin."""
    time.sleep(random.uniform(0.5, 2))


def _is_first_try() -> bool:
    run = current_run()
    assert run
    call = run.tick.timestamp() if run.tick else run.task_id
    return cache.add(f"tried:{run.key}:{call}", True, timeout=86400)
