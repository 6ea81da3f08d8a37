"""One backend around two: a primary, and a table that the whole cluster switches to."""

import logging
import time
from collections.abc import Iterator, Sequence

from django.core.checks import CheckMessage

from django_distlock import conf
from django_distlock.backends.base import Backend, Busy, Claim, Grant, LockState, Undecided
from django_distlock.backends.fallback.board import DatabaseBoard
from django_distlock.backends.fallback.protocol import Protocol
from django_distlock.backends.fallback.seats import name_in, seat_in, split_id
from django_distlock.backends.fallback.switch import Switch, is_fallback
from django_distlock.backends.holder import this_process, write_label
from django_distlock.common.clock import monotonic
from django_distlock.common.pool import queued_at
from django_distlock.common.threads import OnDemand
from django_distlock.errors import LockUnavailable

logger = logging.getLogger("django_distlock")

_PROBE = "\0probe"


class FallbackBackend(Backend):
    def __init__(self, config: conf.AliasConfig, primary: Backend, table: Backend) -> None:
        self.config, self.primary, self.table = config, primary, table
        self._board = DatabaseBoard(config)
        self.switch = Switch(self._board, config.lease, monotonic)
        self._protocol = Protocol(primary, table, self.switch, _sleep)
        self._prober = OnDemand("prober", self._probe, self._must_probe)

    def claim(self, claim: Claim, *, queue: bool) -> Grant | Busy | Undecided:
        try:
            return self._protocol.claim(claim, queue)
        finally:
            self._start_probing()

    def renew(self, claims: Sequence[Claim], timeout: float) -> dict[str, float]:
        try:
            return self._protocol.renew(claims, timeout)
        finally:
            self._start_probing()

    def holds(self, claim: Claim) -> bool:
        try:
            return self._protocol.holds(claim)
        finally:
            self._start_probing()

    def release(self, claim: Claim) -> None:
        self._protocol.release(claim)

    def abandon(self, claim: Claim) -> None:
        self._protocol.abandon(claim)

    def revoke(self, name: str, claim_id: str) -> bool:
        epoch, _ = self.mode()
        seat = seat_in(epoch, Claim(name, id=claim_id)).claim
        revoked = self._protocol.store(epoch).revoke(seat.name, seat.id)
        if self.mode()[0] != epoch:
            raise LockUnavailable("Locks have begun to move to another store. Try again.")
        return revoked

    def inspect(self, name: str | None = None) -> list[LockState]:
        """In a pause, this leaves out the holders that have not moved yet."""
        epoch, _ = self.mode()
        return [
            state._replace(claim_id=split_id(state.claim_id)[0])
            for state in self._protocol.store(epoch).inspect(name and name_in(epoch, name))
            if split_id(state.claim_id)[1] == epoch and state.name != _PROBE
        ]

    def mode(self) -> tuple[int, bool]:
        """The epoch, and whether it is in its pause. This writes nothing."""
        row = self._board.read(None)
        unposted = row.decided > row.epoch
        return max(row.decided, row.epoch), unposted or self.switch.pause_left(row) > 0

    def prune(self) -> Iterator[int]:
        yield from self.table.prune()
        yield from self.primary.prune()

    def check(self) -> list[CheckMessage]:
        return self.primary.check()

    def check_server(self) -> list[CheckMessage]:
        return self.primary.check_server()

    def close(self) -> None:
        self._board.closed = True
        self.primary.close()
        self.table.close()

    def _must_probe(self) -> bool:
        return is_fallback(self.switch.epoch) and not self._board.closed

    def _start_probing(self) -> None:
        if self._must_probe():
            self._prober.start()

    def _probe(self) -> None:
        lease, started = self.config.lease, monotonic()
        try:
            self._protocol.probe(Claim(_PROBE, write_label(_PROBE, this_process()), lease / 3))
        except LockUnavailable as error:
            logger.debug("Cannot report on the primary of %s: %s", self.config, error)
        time.sleep(max(started + lease / 3 - monotonic(), 0))


def _sleep(seconds: float) -> None:
    time.sleep(seconds)
    queued_at.set(0)  # or the pool would answer the next try with the last one's failure
