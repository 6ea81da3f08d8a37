"""A command for every node's crontab, which knows nothing of locks:

manage.py run_locked --once-per "0 6 * * *" sales_report
"""

from typing import Any

from django.core.management.base import BaseCommand, CommandParser

from shop.models import Event, Order


class Command(BaseCommand):
    help = "Print the tickets sold for each event."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--event", default="", help="only events with this in their name")

    def handle(self, *args: Any, **options: Any) -> None:
        for event in Event.objects.filter(name__icontains=options["event"]).order_by("pk"):
            sold = event.orders.filter(status=Order.Status.SOLD).count()
            self.stdout.write(f"{event.name}: {sold} of {event.capacity} sold")
