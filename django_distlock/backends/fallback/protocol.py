"""The fallback's decisions. The stores, the board and time itself are handed in."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from django_distlock.backends.base import Backend, Busy, Claim, Grant, Undecided
from django_distlock.backends.fallback.seats import Seat, Seats, seat_in, split_id
from django_distlock.backends.fallback.switch import Reading, Switch, is_fallback
from django_distlock.errors import LockUnavailable

T = TypeVar("T")

_LEAST_PATIENCE = 0.3  # a shorter lease is lost, rather than pause the cluster for a hiccup


class _NoAnswer(Exception):
    def __init__(self, epoch: int, cause: str) -> None:
        self.epoch, self.cause = epoch, cause


class Protocol:
    def __init__(
        self, primary: Backend, table: Backend, switch: Switch, sleep: Callable[[float], object]
    ) -> None:
        self._primary, self._table, self._switch = primary, table, switch
        self._clock, self._sleep = switch.clock, sleep
        self._patience = min(switch.lease / 10, 2)
        self._fresh = min(switch.lease / 3, 1)  # how old a reading a waiter makes do with
        self._failing: set[int] = set()  # epochs whose store did not answer our last request

    def store(self, epoch: int) -> Backend:
        return self._table if is_fallback(epoch) else self._primary

    def claim(self, claim: Claim, queue: bool) -> Grant | Busy | Undecided:
        claim.state = claim.state or Seats()
        return self._insist(lambda _: self._claim(claim, queue), self._patience)

    def renew(self, claims: Sequence[Claim], timeout: float) -> dict[str, float]:
        # Two failures, the switch and the move must all fit into what is left of a lease.
        first = min(timeout, self._switch.lease / 5)
        return self._insist(
            lambda again: self._renew(claims, first / 2 if again else first),
            min(self._patience, max(first / 2, _LEAST_PATIENCE)),
            first,
        )

    def holds(self, claim: Claim) -> bool:
        return self._insist(lambda _: self._holds(claim), self._patience)

    def release(self, claim: Claim) -> None:
        if not claim.label:  # a dead neighbour's, which stands in a contender's way
            self._insist(lambda _: self._clear(claim), self._patience)
        elif seats := claim.state:
            seats.released = True
            self._leave_before(self._switch.epoch, seats)
            for seat in seats.taken.copy().values():
                self.store(seat.epoch).release(seat.claim)

    def abandon(self, claim: Claim) -> None:
        if seats := claim.state:
            seats.released = True
            self._leave_before(self._switch.epoch + 1, seats)

    def probe(self, claim: Claim) -> None:
        """On the table: try the primary with `claim`, and go back once it is well for everyone."""
        try:
            self._primary.claim(claim, queue=False)
            self._primary.release(claim)
        except LockUnavailable:
            self._primary.abandon(claim)
            if is_fallback(self._switch.read().epoch):
                self._switch.board.report_failure()
        else:
            if (reading := self._switch.read()).may_return:
                self._switch.flip(reading.epoch, "No node has seen it fail for three leases.")

    def _claim(self, claim: Claim, queue: bool) -> Grant | Busy | Undecided:
        seats: Seats = claim.state
        while True:
            reading = self._switch.last or self._switch.read()
            if reading.pause_left:
                reading = self._switch.recent(min(reading.pause_left, self._fresh))
            self._leave_before(reading.epoch, seats)
            if reading.pause_left and reading.epoch not in seats.taken:
                reason = f"Locks are moving to another store, for {reading.pause_left:.1f} s more."
                ask_at = reading.sent + min(reading.pause_left, self._fresh)
                return Undecided(reason, max(ask_at - self._clock(), 0.001), paused=True)
            seat = self._seat(claim, reading.epoch)
            answer = self._ask(seat.epoch, self.store(seat.epoch).claim, seat.claim, queue=queue)
            after = self.confirmation(answer, queue)
            if after.epoch != seat.epoch:
                continue
            if isinstance(answer, Grant):
                seats.held, seats.until = seat, min(answer.until, after.permit)
                return Grant(answer.token, seats.until, seat.epoch)
            if isinstance(answer, Busy):
                return answer._replace(claim_id=split_id(answer.claim_id)[0])
            return answer

    def confirmation(self, answer: Grant | Busy | Undecided, queue: bool) -> Reading:
        """A holder that has moved leaves a claim behind, which first blocks us and then lapses."""
        if isinstance(answer, Grant) or not queue:
            return self._switch.read()
        return self._switch.recent(self._fresh)

    def _clear(self, claim: Claim) -> None:
        seat = seat_in(self._switch.epoch, claim)
        self._ask(seat.epoch, self.store(seat.epoch).release, seat.claim)

    def _renew(self, claims: Sequence[Claim], timeout: float) -> dict[str, float]:
        held: dict[Claim, Seat] = {claim: claim.state.held for claim in claims}
        by_epoch = defaultdict(list)
        for seat in held.values():
            by_epoch[seat.epoch].append(seat.claim)
        answers = {
            epoch: self._ask(epoch, self.store(epoch).renew, batch, timeout)
            for epoch, batch in by_epoch.items()
            if not self._is_given_up(epoch)
        }
        reading, renewed = self._switch.read(timeout), {}
        for claim, seat in held.items():
            seats, answer = claim.state, answers.get(seat.epoch)
            if answer is not None and seat.claim.id not in answer and seats.held is seat:
                continue
            if answer and seat.epoch == reading.epoch and seats.held is seat:
                valid = self._extend(seats, min(answer[seat.claim.id], reading.permit))
            else:
                valid = self._move(claim, reading)
            if valid:
                renewed[claim.id] = seats.until
        return renewed

    def _holds(self, claim: Claim) -> bool:
        seat = claim.state.held
        if not self._is_given_up(seat.epoch):
            holds = self._ask(seat.epoch, self.store(seat.epoch).holds, seat.claim)
            if not holds and claim.state.held is seat:
                return False
        return self._move(claim, self._switch.read())

    def _move(self, claim: Claim, reading: Reading) -> bool:
        """Take a lease to the epoch of `reading`, unless it is there. False if it is lost."""
        seats: Seats = claim.state
        with seats.moving:
            if seats.released or self._clock() >= seats.until:
                return False
            if seats.held and seats.held.epoch >= reading.epoch:
                return True
            seat = self._seat(claim, reading.epoch)
            # ZooKeeper ignores a short `lease=`, so the next renewal may be further off than that.
            seat.claim.lease = max(seat.claim.lease, seats.until - self._clock())
            store = self.store(seat.epoch)
            try:
                answer = self._ask(seat.epoch, store.claim, seat.claim, queue=False)
            finally:
                if seats.released:  # meanwhile, so that the release may have arrived first
                    with suppress(LockUnavailable):
                        store.release(seat.claim)
                    store.abandon(seat.claim)
            if isinstance(answer, Undecided):
                raise LockUnavailable(answer.reason)
            if isinstance(answer, Busy) or not self._extend(
                seats, min(answer.until, reading.permit)
            ):
                return False
            seats.held = seat
            self._leave_before(seat.epoch, seats)
            return True

    def _extend(self, seats: Seats, until: float) -> bool:
        """Only in time. Past its permit, the pause may be over and the lock have had a holder."""
        if self._clock() >= seats.until:
            return False
        seats.until = max(seats.until, until)
        return True

    def _seat(self, claim: Claim, epoch: int) -> Seat:
        seats: Seats = claim.state
        return seats.taken.setdefault(epoch, seat_in(epoch, claim))

    def _leave_before(self, epoch: int, seats: Seats) -> None:
        for seat in seats.taken.copy().values():
            if seat.epoch < epoch:
                self.store(seat.epoch).abandon(seat.claim)
                seats.taken.pop(seat.epoch, None)

    def _is_given_up(self, epoch: int) -> bool:
        """An old store is asked while it answers, since it may know that a claim was revoked."""
        return epoch < self._switch.epoch and epoch in self._failing

    def _ask(self, epoch: int, request: Callable[..., T], *args: object, **options: object) -> T:
        try:
            answer = request(*args, **options)
        except LockUnavailable as error:
            self._failing.add(epoch)
            raise _NoAnswer(epoch, str(error)) from None
        self._failing.discard(epoch)
        return answer

    def _insist(
        self, step: Callable[[bool], T], patience: float, timeout: float | None = None
    ) -> T:
        """Repeat `step`. Switch if the primary fails it twice or more, for `patience` seconds."""
        switch_at: dict[int, float] = {}
        while True:
            try:
                return step(bool(switch_at))
            except _NoAnswer as failure:
                epoch, cause = failure.epoch, failure.cause
            overdue = epoch in switch_at and self._clock() >= switch_at[epoch]
            switch_at.setdefault(epoch, self._clock() + patience)
            try:
                reading = self._switch.read(timeout)
                if overdue and reading.epoch == epoch:
                    reading = self._switch.flip(epoch, cause)
            except LockUnavailable as error:
                raise LockUnavailable(cause if is_fallback(epoch) else f"{cause} {error}") from None
            if reading.epoch == epoch:
                if overdue or is_fallback(epoch):
                    raise LockUnavailable(cause)
                self._sleep(patience / 10)
