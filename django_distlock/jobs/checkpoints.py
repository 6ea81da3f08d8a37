"""Where a long job lets itself be stopped."""

import os

from django_distlock.errors import Interrupted
from django_distlock.jobs.triggers import job_leases
from django_distlock.locks.lock import current_lease

# The pid of a scheduler's child, once that scheduler is stopping.
stopping: set[int] = set()


def checkpoint() -> None:
    """Mark a place where it is safe to stop the job. It asks no server, so call it often.

    Outside a job and a lock, it does nothing.

    Raises:
        LockLost: The lease is lost.
        Interrupted: The job's scheduler is stopping. Another one starts the job again, from its
            beginning and on the same tick. That needs no `recover`, and uses none up.

    Example:
        ::

            @single_instance(schedule="0 3 * * *")
            def send_invoices():
                for invoice in Invoice.objects.filter(sent=False):
                    checkpoint()
                    send(invoice)
    """
    leases = job_leases.get()
    for lease in filter(None, (*leases, current_lease())):
        lease.check()
    if leases and os.getpid() in stopping:
        raise Interrupted("Its scheduler is stopping, so another one starts it again.")
