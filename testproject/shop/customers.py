"""A schedule for each customer. It is stored, so adding one needs no restart."""

from django.db import transaction
from django.utils import timezone

from django_distlock import add_schedule, remove_schedule

from .models import Customer
from .tasks import send_report


@transaction.atomic  # the customer and the schedules commit together, or not at all
def sign_up(name: str, zone: str) -> Customer:
    """The customer gets a report at once, and then at 08:00 in their own zone."""
    customer = Customer.objects.create(name=name, timezone=zone)
    for prefix, when in (("first-report", timezone.now()), ("report", "0 8 * * *")):
        add_schedule(
            f"{prefix}:{customer.pk}", send_report, when, args=[customer.pk], timezone=zone
        )
    return customer


@transaction.atomic
def close_account(customer: Customer) -> None:
    for prefix in ("first-report", "report"):
        remove_schedule(f"{prefix}:{customer.pk}")
    customer.delete()
