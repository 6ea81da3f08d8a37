"""Signals. A receiver that raises is logged by Django and changes nothing."""

from django.dispatch import Signal

# Sent by the `Run` model with `run=`, which is unsaved if the job is not audited.
run_started = Signal()
run_finished = Signal()
run_skipped = Signal()

# Sent by the `Lease` class with `lease=`, usually on a background thread.
lease_lost = Signal()

# Sent by the `Event` model with `event=` and `fallback=`, on a background thread of the one process
# that made the switch.
backend_switched = Signal()
