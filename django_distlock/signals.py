"""The signals that django-distlock sends. A receiver that raises is logged, and changes nothing.

Example:
    Report each run that did not succeed::

        from django.dispatch import receiver
        from django_distlock.signals import run_finished

        @receiver(run_finished)
        def report(sender, run, **kwargs):
            if run.status != "succeeded":
                logger.error("%s: %s", run.job, run.reason)
"""

from django.dispatch import Signal

#: Sent just before a job's function is called. The sender is the `Run` model. The argument `run`
#: is the `Run`, which is unsaved if the job is not audited.
run_started = Signal()

#: Sent when a run has ended, whatever its status. The sender and `run` are as for `run_started`.
run_finished = Signal()

#: Sent when a call is skipped. The sender and `run` are as for `run_started`, and `run.reason`
#: says why.
run_skipped = Signal()

#: Sent once for each crash, by the process that records it (a scheduler, a beat, `prune` or the
#: lock's next holder). The sender and `run` are as for `run_started`.
run_crashed = Signal()

#: Sent when a lease is lost, usually on a background thread. The sender is the `Lease` class, and
#: the argument `lease` is the lost lease.
lease_lost = Signal()

#: Sent when an alias switches to its fallback or back. Only the process that made the switch sends
#: it, on a background thread. The sender is the `Event` model. The argument `event` is the switch's
#: `Event`, and `fallback` is true if the switch was to the fallback.
backend_switched = Signal()
