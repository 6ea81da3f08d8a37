"""One listening connection that wakes all of a process's waiters, each in its turn."""

import os
import time
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass

from django_distlock.backends.base import Claim, Grant
from django_distlock.utils.clock import monotonic, valid_until
from django_distlock.utils.logs import BackgroundLogger
from django_distlock.utils.process import current_process
from django_distlock.utils.text import describe
from django_distlock.utils.threads import LazyThread

logger = BackgroundLogger()

_LINGER = 1.0


@dataclass(slots=True)
class Place:
    """What a waiter knows of its place in the queue."""

    refreshed: float = 0  # from before the request that last set its expiry
    seen_token: int = 0  # the lock's token at that request
    rung_token: int = 0

    def grant(self, claim: Claim) -> Grant | None:
        """The grant that came with the wake-up, if it can be trusted without asking."""
        # A higher token was issued after the last refresh, so it has that refresh's expiry.
        if self.rung_token > self.seen_token and monotonic() < self.refreshed + claim.lease / 2:
            return Grant(self.rung_token, valid_until(self.refreshed, claim.lease))
        return None


class WakeupListener:
    """`listen` connects, then yields batches of "<claim id> <token>", at least once a second."""

    def __init__(self, listen: Callable[[], Generator[Iterable[str], None, None]]) -> None:
        self.address = f"distlock_{os.urandom(12).hex()}"
        self.listening = False
        self._listen = listen
        self._waiting: dict[str, Claim] = {}
        self._last_wanted = 0.0
        self._thread = LazyThread("doorbell", self._run, lambda: self._waiting)

    def expect(self, claim: Claim) -> None:
        """Call this before joining the queue. `claim.state` must be a Place."""
        self._waiting[claim.id] = claim

    def start(self) -> None:
        self._last_wanted = monotonic()
        self._thread.start()

    def forget(self, claim: Claim) -> None:
        self._waiting.pop(claim.id, None)

    def _run(self) -> None:
        process = current_process()
        try:
            with closing(self._listen()) as batches:
                for batch in batches:
                    if not process.is_current:  # a greenlet that a fork copied
                        return
                    if not self.listening:
                        self._set_listening(True)
                    for message in batch:
                        self._ring(*message.split())
                    if not self._waiting and monotonic() > self._last_wanted + _LINGER:
                        return
        except Exception as error:
            # Waiters also ask on a timer, and report an outage themselves.
            logger.debug("Cannot listen for wake-ups: %s", describe(error))
        finally:
            self._set_listening(False)
        time.sleep(0.25)

    def _set_listening(self, listening: bool) -> None:
        if listening != self.listening:
            self.listening = listening
            for claim in self._waiting.copy().values():
                claim.wake()  # a ring may have been missed

    def _ring(self, claim_id: str, token: str) -> None:
        if claim := self._waiting.get(claim_id):
            claim.state.rung_token = int(token)
            claim.wake()
