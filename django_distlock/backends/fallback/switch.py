"""Which store the cluster uses, and for how long a process may rely on having read it."""

from collections.abc import Callable
from threading import RLock
from typing import NamedTuple, Protocol

from django_distlock.utils.clock import valid_until

QUIET_LEASES = 3  # how long a node's report of a failure keeps the cluster on the table


def is_fallback(epoch: int) -> bool:
    """Epochs count switches, so the odd ones are on the table."""
    return epoch % 2 == 1


class Row(NamedTuple):
    """One snapshot of the board. Ages are seconds on the database's clock."""

    decided: int  # the last epoch that has an Event
    epoch: int  # the row's, or 0 if there is none
    age: float
    quiet_for: float  # since the switch, or the last report of a failure
    has_failure: bool = False  # whether one is on record since the switch


class Board(Protocol):
    """What all nodes share. Each call is safe to repeat."""

    def read(self, timeout: float | None) -> Row: ...
    def decide(self, epoch: int, cause: str) -> None: ...
    def post(self, epoch: int) -> None: ...
    def report_failure(self, cause: str) -> None: ...
    def begin_outage(self, epoch: int) -> None: ...
    def end_outage(self, epoch: int) -> None: ...
    def is_inert(self) -> bool: ...


class Reading(NamedTuple):
    epoch: int
    sent: float
    permit: float  # no later epoch grants anything before then
    pause_left: float
    may_return: bool
    outage: float | None  # on the primary: for how long claims have failed, with none answered


class Switch:
    def __init__(self, board: Board, lease: float, clock: Callable[[], float]) -> None:
        self.board, self.lease, self.clock = board, lease, clock
        self.last: Reading | None = None
        self._mutex = RLock()

    @property
    def epoch(self) -> int:
        return self.last.epoch if self.last else 0

    def read(self, timeout: float | None = None) -> Reading:
        """Only renewals give a timeout, and they never queue for a connection."""
        while True:
            known, sent = self.epoch, self.clock()
            row = self.board.read(timeout)
            if row.decided > row.epoch:
                # The pause is timed from here, when the decision is sure to be visible to all.
                # This also finishes a dead node's switch, and restores a deleted row.
                self.board.post(row.decided)
            elif row.epoch < known:
                self.board.decide(known, "The record of this switch had been deleted.")
            else:
                break
        reading = Reading(
            row.epoch,
            sent,
            valid_until(sent, self.lease),
            self.pause_left(row),
            is_fallback(row.epoch) and row.quiet_for >= QUIET_LEASES * self.lease,
            None if is_fallback(row.epoch) or not row.has_failure else row.quiet_for,
        )
        with self._mutex:
            self.last = max(self.last or reading, reading, key=lambda each: (each.epoch, each.sent))
        return reading

    def recent(self, age: float) -> Reading:
        last = self.last
        return last if last and self.clock() < last.sent + age else self.read()

    def flip(self, epoch: int, cause: str) -> Reading:
        """Leave `epoch`. Any number of nodes may do so at once, and make one switch."""
        self.board.decide(epoch + 1, cause)
        return self.read()

    def pause_left(self, row: Row) -> float:
        """How long a permit from before the switch may still be good."""
        return max(self.lease - row.age, 0) if row.epoch else 0
