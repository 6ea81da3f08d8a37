"""What the standbys run. It never ends by itself, so `run_locked` has to stop it."""

import time

from django.core.management.base import BaseCommand

from django_distlock import current_lease
from django_distlock.locks.lease import held_lock
from django_distlock.utils.clock import monotonic
from tests.torture.notes import LEASE, STANDBY, note_grant, noting_body, this


class Command(BaseCommand):
    requires_system_checks = []

    def handle(self, **options):
        lease = current_lease()
        with noting_body() as claim:
            # The last request for a lease that is still valid was made within one lease.
            note_grant(lease, claim, STANDBY, asked=monotonic() - LEASE)
            try:
                while True:
                    if not lease.lost:
                        this.history.note("valid", lease=claim, until=held_lock(lease).deadline)
                    this.history.note("alive", claim=claim)
                    time.sleep(0.1)
            finally:
                this.history.note("ended", lease=claim, lost=lease.lost)
