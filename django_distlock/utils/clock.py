"""The clock that deadlines are kept on."""

import sys
import time
from functools import partial

if sys.platform == "linux":
    # Unlike time.monotonic(), this goes on counting while the machine is suspended.
    monotonic = partial(time.clock_gettime, time.CLOCK_BOOTTIME)
else:
    monotonic = time.monotonic

# Covers a server whose clock runs up to 5% faster than ours.
TRUSTED_SHARE = 0.95


def valid_until(sent: float, lease: float) -> float:
    """The time until which a lease can be trusted, if its request was sent at `sent`."""
    return sent + lease * TRUSTED_SHARE


def micros(seconds: float) -> int:
    return round(seconds * 1_000_000)
