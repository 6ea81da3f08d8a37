from typing import NamedTuple

from django_distlock import conf
from django_distlock.backends.holder import Holder
from django_distlock.utils.durations import SHORTEST_LEASE, Duration, optional_seconds


class LockOptions(NamedTuple):
    """On what terms a lock is asked for."""

    wait: float | None
    lease: float | None
    max_hold: float | None
    backend: str
    holder: Holder | None = None  # by default, this process
    reentrant: bool = True  # if not, it is a rival even to its own thread
    # If set, it sits out a fallback's pause, and then waits afresh for at least this long.
    wait_after_pause: float | None = None
    leaves_in_pause: bool = False  # a pause raises Paused at once, whatever the wait

    @classmethod
    def parse(
        cls, wait: Duration | None, lease: Duration | None, max_hold: Duration | None, backend: str
    ) -> "LockOptions":
        return cls(
            optional_seconds(wait, "wait"),
            optional_seconds(lease, "lease", minimum=SHORTEST_LEASE),
            optional_seconds(max_hold, "max_hold", minimum=0.001),
            conf.checked_alias(backend),
        )
