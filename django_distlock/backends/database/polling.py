"""The queue on any database: waiters read the row, and write only when it is their turn."""

import random
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from django.db import connections

from django_distlock.backends.base import Busy, Claim, Grant
from django_distlock.backends.database.statements import Statements
from django_distlock.backends.wakeups import Place
from django_distlock.db.failures import SQLiteLocked
from django_distlock.db.private import PrivateDatabase
from django_distlock.db.sql import Connection, blocks_other_connections, execute, fetch
from django_distlock.utils.clock import monotonic, valid_until


@dataclass(slots=True)
class Seat(Place):
    params: dict[str, Any] = field(default_factory=dict)
    test: object = None  # the test case's transaction that the claim lives in
    queued: bool = False  # it may have a waiter row
    wrote: bool = False  # it may be in the lock's row
    polled_token: int = 0
    moved_at: float = 0  # when the lock was last seen to change hands


class View(NamedTuple):
    claim: str
    label: str
    token: int
    micros_left: int
    revoked: bool
    first_claim: str | None
    first_label: str | None
    ahead: int

    def is_held_by(self, claim: Claim) -> bool:
        return self.claim == claim.id and self.micros_left > 0 and not self.revoked

    def is_turn_of(self, claim: Claim) -> bool:
        return self.is_held_by(claim) or (
            self.micros_left <= 0 and self.first_claim in (None, claim.id)
        )


class PollingQueue:
    def __init__(self, database: PrivateDatabase, sql: Statements, timeout: float) -> None:
        self.database, self.sql, self.timeout = database, sql, timeout

    def claim(self, claim: Claim, queue: bool) -> Grant | Busy:
        seat: Seat = claim.state
        # Timed from after any login, which may be slower than a short lease.
        sent, view = self.database.run(
            lambda db: (monotonic(), self._take_if_due(db, claim)), self.timeout
        )
        if view.is_held_by(claim):
            return Grant(view.token, valid_until(sent, view.micros_left / 1e6))
        if not seat.test and blocks_other_connections(connections[self.database.alias]):
            # The holder cannot release until our transaction ends, so waiting would deadlock.
            return self.busy(claim, view)._replace(retry_in=-1)
        if queue and self.refresh_is_due(claim):
            seat.queued = True
            # Without a place, a waiter still gets the lock when nobody else is in line.
            with suppress(SQLiteLocked):
                timeout = 0.25 if self.database.vendor == "sqlite" else self.timeout
                self.database.run(lambda db: execute(db, self.sql.join, seat.params), timeout)
                seat.refreshed = sent
        return self.busy(claim, view)

    def _take_if_due(self, connection: Connection, claim: Claim) -> View:
        seat: Seat = claim.state
        view = self.look(connection, claim)
        while view is None or view.is_turn_of(claim):
            if view is None:
                execute(connection, self.sql.create, seat.params)
            seat.wrote = True
            taken = execute(connection, self.sql.take, seat.params)
            view = self.look(connection, claim)
            if taken and view:
                if seat.queued:
                    execute(connection, self.sql.leave, seat.params)
                    seat.queued, seat.refreshed = False, 0
                break
        return view

    def release(self, claim: Claim) -> None:
        seat: Seat = claim.state

        def release(connection: Connection) -> None:
            if seat.queued:
                execute(connection, self.sql.leave, seat.params)
            if seat.wrote or not claim.label:
                execute(connection, self.sql.free, seat.params)

        if seat.queued or seat.wrote:
            self.database.run(release, self.timeout)

    def abandon(self, claim: Claim) -> None:
        pass

    def look(self, connection: Connection, claim: Claim) -> View | None:
        rows = fetch(connection, self.sql.look, claim.state.params)
        return View(*rows[0]) if rows else None

    def refresh_is_due(self, claim: Claim) -> bool:
        return bool(monotonic() > claim.state.refreshed + claim.lease / 4)

    def busy(self, claim: Claim, view: View) -> Busy:
        retry_in = min(self.pause(claim.state, view), claim.lease / 3)
        if view.micros_left <= 0 and view.first_claim and view.first_label:
            return Busy(view.first_claim, view.first_label, retry_in, view.ahead)
        retry_in = min(retry_in, max(view.micros_left, 0) / 1e6 + 0.002 * (1 + view.ahead))
        return Busy(view.claim, view.label, retry_in, view.ahead)

    def pause(self, seat: Seat, view: View) -> float:
        """Short while the lock changes hands quickly, and longer further back in the line."""
        now = monotonic()
        if view.token != seat.polled_token:
            seat.polled_token, seat.moved_at = view.token, now
        pace = min(max((now - seat.moved_at) / 10, 0.004), 0.05)
        return pace * (1 + view.ahead) * random.uniform(0.5, 1)
