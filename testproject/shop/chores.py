"""Jobs that misbehave on purpose, so that `make admin` has something to show."""

import random
import time

from django_distlock import current_lease, single_instance

from .optional_celery import shared_task


@shared_task
@single_instance
def sync_stock() -> None:
    """Its supplier is unreliable."""
    time.sleep(random.uniform(0.2, 1))
    if random.random() < 0.3:
        raise ConnectionError("The supplier's stock feed did not answer.")


@shared_task
@single_instance
def rebuild_search_index() -> None:
    """It is often still running at its next call, which then skips."""
    time.sleep(random.uniform(1, 4))


@shared_task
@single_instance(wait="1d")
def export_orders() -> None:
    """It hangs until someone force-releases its lock."""
    lease = current_lease()
    assert lease
    while not lease.lost:
        time.sleep(0.2)
    export_orders.delay()  # The waiter takes over, and this call is the next waiter.
