"""The queue on PostgreSQL: a release grants the next waiter and tells it by NOTIFY.

Statements sent together form one transaction on the server, so a frozen client holds no row lock.
Each script locks the lock's row first, which puts all changes to one queue in a single order.
"""

import math
import selectors
from collections.abc import Generator
from typing import Any

from django_distlock.backends.base import Busy, Claim, Grant
from django_distlock.backends.database.polling import PollingQueue, Seat, View
from django_distlock.backends.database.statements import LOCKS, WAITERS, Statements
from django_distlock.backends.wakeups import WakeupListener
from django_distlock.db.connection import PostgreSQLConnection
from django_distlock.db.prepared import PreparedSQL
from django_distlock.db.private import PrivateDatabase
from django_distlock.db.sql import Connection, execute, fetch
from django_distlock.utils.clock import monotonic, valid_until

# Waiters poll instead of listening when the site needs the server's connections.
_HAS_ROOM = """SELECT SUM(numbackends) <= current_setting('max_connections')::int / 2
    FROM pg_stat_database"""
_ROOM_CHECK_INTERVAL, _BEFORE_LISTENING_AGAIN = 2.0, 5.0


class NotifyingQueue(PollingQueue):
    def __init__(self, database: PrivateDatabase, sql: Statements, timeout: float) -> None:
        super().__init__(database, sql, timeout)
        self._doorbell = WakeupListener(self._listen)
        self._may_listen_at = 0.0
        now = sql.now
        mine = f"EXISTS (SELECT FROM {LOCKS} WHERE id = %(id)s AND claim = %(claim)s)"
        take = f"""
            {sql.insert}
            SELECT %(id)s, %(space)s, %(claim)s, %(label)s, {now}, {now}, {now} + %(lease)s, FALSE
            {{}} ON CONFLICT (id) DO UPDATE SET {sql.become_holder} WHERE {sql.my_turn}
            RETURNING token"""
        # A refused upsert still locks the row, and then waits for the disk.
        unless_held = f"""WHERE NOT EXISTS
            (SELECT FROM {LOCKS} WHERE id = %(id)s AND claim <> %(claim)s AND expires > {now})"""
        hand_over = f"""
            WITH next AS (
                DELETE FROM {WAITERS}
                WHERE id = (SELECT w.id {sql.line} ORDER BY w.id LIMIT 1)
                  AND EXISTS (SELECT FROM {LOCKS} WHERE id = %(id)s AND expires = 0 FOR UPDATE)
                RETURNING claim, label, doorbell, expires)
            UPDATE {LOCKS} SET token = {sql.next_token}, claim = next.claim, label = next.label,
                granted = {now}, expires = next.expires, revoked = FALSE
            FROM next WHERE id = %(id)s
            RETURNING pg_notify(next.doorbell, next.claim || ' ' || token)"""
        self._look = PreparedSQL(sql.look)
        self._take = PreparedSQL(take.format(unless_held))
        self._take_or_join = PreparedSQL(
            take.format(""),
            f"{sql.leave} AND {mine}",
            f"{sql.insert_waiter} SELECT {sql.waiter_values} WHERE NOT {mine} {sql.keep_place}",
            sql.look,
        )
        self._free = PreparedSQL(sql.free, hand_over)
        self._leave_and_free = PreparedSQL(
            f"SELECT FROM {LOCKS} WHERE id = %(id)s FOR UPDATE", sql.leave, sql.free, hand_over
        )

    def claim(self, claim: Claim, queue: bool) -> Grant | Busy:
        seat: Seat = claim.state
        answer = seat.grant(claim) or self.database.run(
            lambda db: self._ask(db, claim, queue), self.timeout
        )
        if isinstance(answer, Grant):
            seat.queued = False
            self._doorbell.forget(claim)
        elif queue and monotonic() >= self._may_listen_at:
            self._doorbell.start()
        return answer

    def _ask(self, connection: Connection, claim: Claim, queue: bool) -> Grant | Busy:
        seat: Seat = claim.state
        while True:
            sent = monotonic()
            if not seat.queued:
                seat.wrote = True
                if row := self._take.run(connection, seat.params):
                    return Grant(row[0], valid_until(sent, claim.lease))
            view = None
            if not (queue and self.refresh_is_due(claim)):
                view = self.look(connection, claim)
            if queue and (view is None or (view.micros_left <= 0 and view.is_turn_of(claim))):
                view = self._join(connection, claim, sent)
            if view and view.is_held_by(claim):
                return Grant(view.token, valid_until(sent, view.micros_left / 1e6))
            if view and not view.is_turn_of(claim):
                return self.busy(claim, view)

    def _join(self, connection: Connection, claim: Claim, sent: float) -> View:
        seat: Seat = claim.state
        seat.queued = True
        seat.params["doorbell"] = self._doorbell.address
        self._doorbell.expect(claim)
        view = View(*self._take_or_join.run(connection, seat.params))
        seat.refreshed, seat.seen_token = sent, view.token
        return view

    def release(self, claim: Claim) -> None:
        seat: Seat = claim.state
        self._doorbell.forget(claim)
        script = self._leave_and_free if seat.queued else self._free
        self.database.run(lambda db: script.run(db, seat.params), self.timeout)

    def abandon(self, claim: Claim) -> None:
        self._doorbell.forget(claim)

    def look(self, connection: Connection, claim: Claim) -> View | None:
        row = self._look.run(connection, claim.state.params)
        return View(*row) if row else None

    def pause(self, seat: Seat, view: View) -> float:
        if self._doorbell.listening:
            return 1 + view.ahead / 10  # only a net, for a lost NOTIFY or a dead waiter
        return super().pause(seat, view)

    def _listen(self) -> Generator[list[str], None, None]:
        if monotonic() < self._may_listen_at:
            return
        connection = self.database.new_connection()
        assert isinstance(connection, PostgreSQLConnection)
        try:
            self._may_listen_at = monotonic() + _BEFORE_LISTENING_AGAIN  # unless all goes well
            has_room = connection.run(_has_room, self.timeout)
            if connection.is_pooled:
                self._may_listen_at = math.inf
            if connection.is_pooled or not has_room:
                return
            link = connection.run(self._subscribe, self.timeout)
            self._may_listen_at = 0
            with selectors.DefaultSelector() as selector:
                selector.register(link, selectors.EVENT_READ)
                yield []
                while has_room:
                    check_at = monotonic() + _ROOM_CHECK_INTERVAL
                    while monotonic() < check_at:
                        yield _notifications(link) if selector.select(0.5) else []
                    # On the other connection, since a query here would swallow notifications.
                    has_room = self.database.run(_has_room, self.timeout)
            self._may_listen_at = monotonic() + _BEFORE_LISTENING_AGAIN
        finally:
            connection.close()

    def _subscribe(self, connection: Connection) -> Any:
        execute(connection, f"LISTEN {self._doorbell.address}")
        return connection.connection


def _has_room(connection: Connection) -> bool:
    return bool(fetch(connection, _HAS_ROOM)[0][0])


def _notifications(link: Any) -> list[str]:
    if hasattr(link, "pgconn"):
        link.pgconn.consume_input()
        return [note.extra.decode() for note in iter(link.pgconn.notifies, None)]
    link.poll()
    notes, link.notifies = link.notifies, []
    return [note.payload for note in notes]
