"""The fallback's decisions. The stores, the board and time itself are handed in."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar

from django_distlock.backends.base import Backend, Busy, Claim, Grant, OverLimit, RetryLater
from django_distlock.backends.fallback.seats import Seat, Seats, seat_in, split_id
from django_distlock.backends.fallback.switch import Reading, Switch, is_fallback
from django_distlock.errors import LockUnavailable

T = TypeVar("T")

_HICCUP = 0.3  # a lease too short to sit this out is lost, rather than pause the cluster
_RENEWER_RETURNS = 1.5  # the renewer repeats a failed renewal within this many seconds


class _NoAnswer(Exception):
    def __init__(self, epoch: int, cause: str) -> None:
        self.epoch, self.cause = epoch, cause


class Outage(NamedTuple):
    """An unbroken run of this process's requests that the primary failed."""

    epoch: int
    first: float  # when the first was sent
    last: float  # when the last was sent: its timeout may have outlasted the outage
    seen: float  # when the last one failed


class Protocol:
    def __init__(
        self, primary: Backend, table: Backend, switch: Switch, sleep: Callable[[float], object]
    ) -> None:
        self._primary, self._table, self._switch = primary, table, switch
        self._clock, self._sleep = switch.clock, sleep
        self._patience = switch.lease / 3  # a shorter outage costs less than two pauses
        self._retry_in = min(switch.lease / 100, 0.25)
        self.outage: Outage | None = None
        self._fresh = min(switch.lease / 3, 1)  # how old a reading a waiter makes do with
        self._failing: set[int] = set()  # epochs whose store did not answer our last request

    def store(self, epoch: int) -> Backend:
        return self._table if is_fallback(epoch) else self._primary

    def claim(self, claim: Claim, queue: bool) -> Grant | Busy | RetryLater:
        """In an outage this returns RetryLater, so that the caller's `wait` decides."""
        seats = claim.state = claim.state or Seats()
        # One lost reply is no outage, so the first failure gets another try at once.
        try_again = not self._outage_at(self._clock())
        while True:
            sent = self._clock()
            try:
                answer = self._claim(claim, queue)
            except _NoAnswer as failure:
                seats.failing_since = min(seats.failing_since, sent)
                overdue = sent >= seats.failing_since + self._patience
                if try_again and not is_fallback(failure.epoch):
                    try_again = False
                    self._sleep(0)
                elif not self._has_switched(failure, overdue, share=True):
                    return RetryLater(failure.cause, self._retry_in, paused=True)
            else:
                seats.failing_since = math.inf
                return answer

    def renew(self, claims: Sequence[Claim], timeout: float) -> dict[str, float]:
        started, again = self._clock(), False
        while True:
            try:
                return self._renew(claims, timeout)
            except _NoAnswer as failure:
                spare = self._time_to_spare(claims)
                overdue = again and spare <= 0 and self._clock() >= started + _HICCUP
                if self._has_switched(failure, overdue, timeout):
                    continue
                # Other leases are falling due, and the renewer brings them along next time.
                if (again or self._clock() >= started + _HICCUP) and spare > _RENEWER_RETURNS:
                    raise LockUnavailable(failure.cause) from None
            again = True
            self._sleep(self._retry_in)

    def holds(self, claim: Claim) -> bool:
        switch_at = self._clock() + self._patience
        while True:
            overdue = self._clock() >= switch_at
            try:
                return self._holds(claim)
            except _NoAnswer as failure:
                if not self._has_switched(failure, overdue):
                    self._sleep(self._retry_in)

    def release(self, claim: Claim) -> None:
        """This never causes a switch: it is repeated later, or the claim lapses."""
        if not claim.label:  # a dead neighbour's, which stands in a contender's way
            seat = seat_in(self._switch.epoch, claim)
            self.store(seat.epoch).release(seat.claim)
        elif seats := claim.state:
            seats.released = True
            self._leave_before(self._switch.epoch, seats)
            for seat in seats.taken.copy().values():
                self.store(seat.epoch).release(seat.claim)

    def abandon(self, claim: Claim) -> None:
        if seats := claim.state:
            seats.released = True
            self._leave_before(self._switch.epoch + 1, seats)

    def probe(self, claim: Claim) -> str:
        """Try the primary with `claim`. Return why that failed, or "" if it worked.

        On the table, report a failure, and go back once the primary is well for everyone.
        """
        try:
            answer = self._primary.claim(claim, queue=False)
            if isinstance(answer, RetryLater):
                raise LockUnavailable(answer.reason)
            self._primary.release(claim)
        except LockUnavailable as error:
            self._primary.abandon(claim)
            if is_fallback(self._switch.read().epoch):
                self._switch.board.report_failure(str(error))
            return str(error)
        self.outage = None
        reading = self._switch.read()
        self._end_shared_outage(reading)
        if reading.may_return:
            self._switch.flip(reading.epoch, "No node has seen it fail for three leases.")
        return ""

    def _claim(self, claim: Claim, queue: bool) -> Grant | Busy | RetryLater:
        seats: Seats = claim.state
        while True:
            reading = self._switch.last or self._switch.read()
            if reading.pause_left:
                reading = self._switch.recent(min(reading.pause_left, self._fresh))
            self._leave_before(reading.epoch, seats)
            if reading.pause_left and reading.epoch not in seats.taken:
                reason = f"Locks are moving to another store, for {reading.pause_left:.1f} s more."
                ask_at = reading.sent + min(reading.pause_left, self._fresh)
                return RetryLater(reason, max(ask_at - self._clock(), 0.001), paused=True)
            seat = self._seat(claim, reading.epoch)
            answer = self._ask(seat.epoch, self.store(seat.epoch).claim, seat.claim, queue=queue)
            after = self.confirmation(answer, queue)
            if after.epoch != seat.epoch:
                continue
            self._end_shared_outage(after)
            if isinstance(answer, Grant):
                seats.held, seats.until = seat, min(answer.until, after.permit)
                seats.span = seats.until - self._clock()
                return Grant(answer.token, seats.until, seat.epoch)
            if isinstance(answer, Busy):
                return answer._replace(claim_id=split_id(answer.claim_id)[0])
            return answer

    def confirmation(self, answer: Grant | Busy | RetryLater, queue: bool) -> Reading:
        """A holder that has moved leaves a claim behind, which first blocks us and then lapses."""
        if isinstance(answer, Grant) or not queue:
            return self._switch.read()
        return self._switch.recent(self._fresh)

    def _renew(self, claims: Sequence[Claim], timeout: float) -> dict[str, float]:
        held: dict[Claim, Seat] = {claim: claim.state.held for claim in claims}
        by_epoch = defaultdict(list)
        for seat in held.values():
            by_epoch[seat.epoch].append(seat.claim)
        # The primary gets over half of the time to spare, which leaves room for another try.
        least = max(min((claim.state.span for claim in claims), default=0) / 10, 0.01)
        cut = min(timeout, max(self._time_to_spare(claims) * 0.6, least))
        answers = {
            epoch: self._ask(
                epoch, self.store(epoch).renew, batch, timeout if is_fallback(epoch) else cut
            )
            for epoch, batch in by_epoch.items()
            if not self._is_given_up(epoch)
        }
        reading, renewed = self._switch.read(timeout), {}
        if reading.epoch in answers:
            self._end_shared_outage(reading)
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
            if isinstance(answer, RetryLater):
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
        seats.span = seats.until - self._clock()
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
        sent, on_primary = self._clock(), not is_fallback(epoch)
        try:
            answer = request(*args, **options)
            if on_primary and isinstance(answer, RetryLater):  # for one, it is still connecting
                raise LockUnavailable(answer.reason)
        except OverLimit:
            raise  # the store is well, and the limit is this process's own
        except LockUnavailable as error:
            self._failing.add(epoch)
            if on_primary:
                known = self._outage_at(sent)
                first = known.first if known and known.epoch == epoch else sent
                self.outage = Outage(epoch, first, sent, self._clock())
            raise _NoAnswer(epoch, str(error)) from None
        self._failing.discard(epoch)
        if on_primary:
            self.outage = None
        return answer

    def _outage_at(self, time: float) -> Outage | None:
        """A failure that ended over a lease ago says nothing about the time since."""
        outage = self.outage
        return outage if outage and time < outage.seen + self._switch.lease else None

    def _time_to_spare(self, claims: Sequence[Claim]) -> float:
        """How long until the first of these leases has only enough left to switch and move."""
        now, spare = self._clock(), math.inf
        for claim in claims:
            seats: Seats = claim.state
            if now < seats.until and not seats.released:
                needed = max(seats.span / 4, min(seats.span * 0.45, 1))
                spare = min(spare, seats.until - needed - now)
        return spare

    def _has_switched(
        self, failure: _NoAnswer, overdue: bool, timeout: float | None = None, share: bool = False
    ) -> bool:
        """Switch if this request is `overdue`, or the outage is long. False if it is too early.

        Raise LockUnavailable if no switch can help.
        """
        epoch = failure.epoch
        try:
            reading = self._switch.read(timeout)
            if reading.epoch == epoch and not (is_fallback(epoch) or self._switch.board.is_inert()):
                if not overdue and self._outage_length(reading, share) < self._patience:
                    return False
                reading = self._switch.flip(epoch, failure.cause)
        except LockUnavailable as error:
            both = failure.cause if is_fallback(epoch) else f"{failure.cause} {error}"
            raise LockUnavailable(both) from None
        if reading.epoch == epoch:
            raise LockUnavailable(failure.cause) from None
        return True

    def _outage_length(self, reading: Reading, share: bool) -> float:
        """With `share`, it is also timed on the board, for processes that do not outlast it."""
        outage = self.outage
        if not outage or outage.epoch != reading.epoch:  # another thread has had an answer
            return 0
        length = outage.last - outage.first
        if share and reading.outage is not None:
            return max(length, reading.outage - (self._clock() - outage.last))
        if share:
            self._switch.board.begin_outage(reading.epoch)
        return length

    def _end_shared_outage(self, reading: Reading) -> None:
        if reading.outage is not None:
            with suppress(LockUnavailable):  # the next answer tries again
                self._switch.board.end_outage(reading.epoch)
