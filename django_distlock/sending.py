"""`send_once`. This module imports without Celery, and before Django has loaded the models."""

from typing import Any

from django_distlock.utils.durations import Duration, seconds


def send_once(signature: Any, *, countdown: Duration = 0) -> Any:
    """Send a Celery task, unless a message for the same job and key is still waiting to start.

    A run starts after the last call, unless the broker loses the message. So the message is
    requeued if the lock is busy, whatever the job's ``on_busy`` says, and it never expires. The
    first call's arguments win. Inside a transaction, all of this happens at the commit.
    It queries the ledger, so async code must call it through ``sync_to_async``.

    Args:
        signature: A signature of a task that has ``@single_instance``.
        countdown: How long the message waits, to gather a burst. Later calls do not extend it.

    Returns:
        The waiting message's ``AsyncResult``, or ``None`` inside a transaction.

    Raises:
        TypeError: ``signature`` is not the signature of a job, or lacks an argument for its key.
        ValueError: The job has ``once_per``, ``schedule``, ``min_interval``, ``expires`` or
            ``audit=False``, or ``countdown`` is not a valid duration.

    Example:
        Reindex a product once, however often it is saved within five seconds::

            @receiver(post_save, sender=Product)
            def product_saved(instance, **kwargs):
                send_once(reindex.s(instance.pk), countdown=5)
    """
    from django_distlock.celery.send_once import send

    return send(signature, seconds(countdown, "countdown"))
