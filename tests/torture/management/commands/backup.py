"""What the cron lines run. It lasts long enough to be aimed at."""

from django.core.management.base import BaseCommand

from django_distlock import current_run
from tests.torture.notes import noting_body, stay_alive, this


class Command(BaseCommand):
    requires_system_checks = []

    def handle(self, **options):
        with noting_body(current_run().task_id) as claim:
            stay_alive(claim, 1)
            this.history.note("backed up", claim=claim)
