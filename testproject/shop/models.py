from django.db import models


class Event(models.Model):
    name = models.CharField(max_length=100, unique=True)
    capacity = models.PositiveIntegerField()
    seats_left = models.PositiveIntegerField()
    version = models.PositiveIntegerField(default=0)  # only for selling.with_version_check

    def __str__(self) -> str:
        return self.name


class Order(models.Model):
    """One buyer's request for one ticket."""

    class Status(models.TextChoices):
        WAITING = "waiting"
        SOLD = "sold"
        SOLD_OUT = "sold out"

    event = models.ForeignKey(Event, models.CASCADE, related_name="orders")
    status = models.CharField(max_length=10, choices=Status.choices, default=Status.WAITING)
    # Not unique on purpose: a constraint would hide what happens without the lock.
    seat = models.PositiveIntegerField(null=True, blank=True)

    def __str__(self) -> str:
        return f"Order {self.pk}: {self.status}"


class Customer(models.Model):
    name = models.CharField(max_length=100)
    timezone = models.CharField(max_length=64)

    def __str__(self) -> str:
        return self.name


class Report(models.Model):
    """A report that a customer was sent. Saving one stands in for a mail service."""

    customer = models.ForeignKey(Customer, models.CASCADE, related_name="reports")
    day = models.DateField()
    text = models.TextField()

    def __str__(self) -> str:
        return f"Report of {self.day}"


class WarmUp(models.Model):
    """The shop's own note that a warm-up finished, to check the ledger against."""

    task_id = models.CharField(max_length=255, blank=True)
    node = models.CharField(max_length=255)

    def __str__(self) -> str:
        return f"Warm-up on {self.node}"
