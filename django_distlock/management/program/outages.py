"""Sitting out an outage, for a `run_locked` that waits."""

import time

from django_distlock.errors import LockUnavailable
from django_distlock.utils.clock import monotonic
from django_distlock.utils.logs import BackgroundLogger
from django_distlock.utils.text import printable

logger = BackgroundLogger()

_TRY_AGAIN_AFTER = 1.0
_WARN_EVERY = 60.0


class Outages:
    """Paces one waiting process, and logs at most one warning a minute."""

    def __init__(self, job: str) -> None:
        self._job, self._warn_at = job, 0.0

    def pause_after(self, error: LockUnavailable) -> None:
        if monotonic() >= self._warn_at:
            self._warn_at = monotonic() + _WARN_EVERY
            logger.warning("%s keeps waiting through an outage: %s", printable(self._job), error)
        time.sleep(_TRY_AGAIN_AFTER)
