"""The sale that the benchmarks make."""

import uuid

from tests.support.app.models import Counter


def sell():
    seats = Counter.objects.get(name="seats")
    seats.value += 1
    seats.save()
    Counter.objects.create(name=uuid.uuid4().hex, value=seats.value)
