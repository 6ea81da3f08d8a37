"""Locks in a table: one row per name decides the holder, and waiter rows decide the order."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

from django.core.checks import CheckMessage
from django.db import DEFAULT_DB_ALIAS, connections

from django_distlock import conf
from django_distlock.backends.base import (
    Backend,
    Busy,
    Claim,
    Grant,
    LockState,
    RetryLater,
    batches,
)
from django_distlock.backends.database.polling import PollingQueue, Seat
from django_distlock.backends.database.postgresql import NotifyingQueue
from django_distlock.backends.database.statements import LOCKS, WAITERS, Statements
from django_distlock.db import testcases
from django_distlock.db.checks import check_routers
from django_distlock.db.failures import SQLiteLocked
from django_distlock.db.private import private_database
from django_distlock.db.sql import Connection, blocks_other_connections, execute, fetch
from django_distlock.utils.clock import micros, monotonic, valid_until
from django_distlock.utils.text import digest

_TEST_LEASE = 365 * 86400


class DatabaseBackend(Backend):
    option_names = ("DATABASE",)

    def __init__(self, config: conf.AliasConfig) -> None:
        super().__init__(config)
        alias = self.options.get("DATABASE", DEFAULT_DB_ALIAS)
        self.database = private_database(conf.database(alias, f"{config}['OPTIONS']['DATABASE']"))
        self._space = digest(config.prefix)
        self._sql = Statements(self.database.vendor)
        self.timeout = self.database.timeout(self.timeout)
        self._polling = PollingQueue(self.database, self._sql, self.timeout)
        self._queue = self._polling
        if self.database.vendor == "postgresql":
            self._queue = NotifyingQueue(self.database, self._sql, self.timeout)

    def claim(self, claim: Claim, *, queue: bool) -> Grant | Busy | RetryLater:
        seat = self._seat(claim)
        if seat.test:
            # Renewing would mean using the test's connection behind its back.
            seat.params["lease"] = micros(_TEST_LEASE)
            answer = self._polling.claim(claim, queue)
            return answer._replace(until=math.inf) if isinstance(answer, Grant) else answer
        try:
            return self._queue.claim(claim, queue)
        except SQLiteLocked as error:
            if blocks_other_connections(connections[self.database.alias]):
                raise
            return RetryLater(str(error), 0.01)

    def renew(self, claims: Sequence[Claim], timeout: float) -> dict[str, float]:
        renewed = {}
        for batch in batches(claims):
            for lease in {claim.lease for claim in batch}:
                alike = [claim for claim in batch if claim.lease == lease]
                renewed.update(self._renew(alike, lease, timeout))
        return renewed

    def _renew(self, claims: list[Claim], lease: float, timeout: float) -> dict[str, float]:
        update, select = self._sql.renew({c.id: c.state.params["id"] for c in claims})

        def renew(connection: Connection) -> dict[str, float]:
            until = valid_until(monotonic(), lease)
            if execute(connection, update, {"lease": micros(lease)}) == len(claims):
                return {claim.id: until for claim in claims}
            return {row[0]: until for row in fetch(connection, select)}

        return self.database.run(renew, timeout, urgent=True)

    def holds(self, claim: Claim) -> bool:
        params = self._seat(claim).params
        return bool(self.database.run(lambda db: fetch(db, self._sql.holds, params), self.timeout))

    def release(self, claim: Claim) -> None:
        seat = self._seat(claim)
        if not seat.test:
            self._queue.release(claim)
        elif testcases.is_running(seat.test):
            self._polling.release(claim)

    def abandon(self, claim: Claim) -> None:
        self._queue.abandon(claim)

    def is_blocked_by(self, connection: Connection) -> bool:
        return connection.alias == self.database.alias and connection.vendor == "sqlite"

    def revoke(self, name: str, claim_id: str) -> bool:
        params = {"id": digest(self._space, name), "claim": claim_id}
        return bool(
            self.database.run(lambda db: execute(db, self._sql.revoke, params), self.timeout)
        )

    def inspect(self, name: str | None = None) -> list[LockState]:
        sql = self._sql.inspect + ("" if name is None else " AND id = %(id)s")
        params = {"space": self._space, "id": digest(self._space, name)}
        rows = self.database.run(lambda db: fetch(db, sql, params), self.timeout)
        return [LockState.from_row(*row) for row in rows]

    def prune(self) -> Iterator[int]:
        for table, idle in ((WAITERS, self._sql.dead_waiters), (LOCKS, self._sql.idle_locks)):
            while count := self.database.run(partial(self._delete_some, table, idle), 30):
                yield count

    def check(self) -> list[CheckMessage]:
        return check_routers(self.database.alias, f"The DATABASE of {self.config}")

    def _delete_some(self, table: str, condition: str, connection: Connection) -> int:
        rows, params = f"FROM {table} WHERE {condition}", {"space": self._space}
        found = fetch(connection, f"SELECT id {rows} LIMIT 500", params)
        ids = ", ".join(repr(row[0]) for row in found)  # our own numbers and hex digits
        # With the condition again, since a lock may have been taken meanwhile.
        return len(found) and execute(connection, f"DELETE {rows} AND id IN ({ids})", params)

    def _seat(self, claim: Claim) -> Seat:
        if claim.state is None:
            params = {
                "id": digest(self._space, claim.name),
                "space": self._space,
                "claim": claim.id,
                "label": claim.label,
                "lease": micros(claim.lease),
                "doorbell": "",
            }
            test = testcases.current_test(self.database.alias)
            # A claim without a label is someone else's, and may be anywhere in the queue.
            claim.state = Seat(params=params, test=test, queued=not claim.label)
        seat: Seat = claim.state
        return seat
