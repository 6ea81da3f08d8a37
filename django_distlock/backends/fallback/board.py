"""The switch, in the ledger's database: an Event decides each epoch, and a row times it."""

import json
import math
import os
from datetime import datetime, timezone
from functools import partial
from typing import NamedTuple

from django_distlock import conf
from django_distlock.backends.fallback.switch import QUIET_LEASES, Row, is_fallback
from django_distlock.backends.holder import this_process
from django_distlock.db import orm, testcases
from django_distlock.db.prepared import PreparedSQL
from django_distlock.db.private import PrivateDatabase, private_database
from django_distlock.db.sql import NOW, Connection, execute, fetch, on_conflict, server_time
from django_distlock.errors import LockUnavailable
from django_distlock.models import Event, SwitchRow, Waiter
from django_distlock.signals import backend_switched
from django_distlock.utils.clock import micros
from django_distlock.utils.logs import BackgroundLogger
from django_distlock.utils.text import digest
from django_distlock.utils.threads import spawn

logger = BackgroundLogger()

_ROWS, _EVENTS = SwitchRow._meta.db_table, Event._meta.db_table
# A report is stored as a waiter for the switch's id. It expires and is pruned like any other.
_REPORTS = Waiter._meta.db_table


class Report(NamedTuple):
    """A node's latest failure to use the primary, while the cluster is on the table."""

    process: str
    cause: str
    age: float

    def __str__(self) -> str:
        return f"{self.process} could not use the primary {self.age:.0f} s ago: {self.cause}"


class DatabaseBoard:
    def __init__(self, config: conf.AliasConfig, database: PrivateDatabase | None = None) -> None:
        self._config, self._id = config, digest(config.prefix, config.alias)
        self._database = database or private_database(conf.ledger_database())
        self._newest, self.closed = 0, False
        vendor, mine = self._database.vendor, f"id = '{self._id}'"
        now = NOW[vendor]
        self._read = PreparedSQL(f"""
            SELECT decided, epoch, {now} - switched, {now} - failed,
                   CASE WHEN failed > switched THEN 1 ELSE 0 END
            FROM (SELECT MAX(epoch) AS decided FROM {_EVENTS} WHERE switch = %(id)s) events
            LEFT JOIN {_ROWS} ON id = %(id)s""")
        self._create = f"""
            INSERT INTO {_ROWS} (id, epoch, switched, failed) VALUES ('{self._id}', 0, 0, 0)
            {on_conflict(vendor, "id")} {mine}"""
        self._post = f"""
            UPDATE {_ROWS} SET switched = {now}, failed = {now}, epoch = %(epoch)s
            WHERE {mine} AND epoch < %(epoch)s"""
        self._report = f"UPDATE {_ROWS} SET failed = {now} WHERE {mine}"
        # On the primary, `failed` is when the outage began. With no outage, it equals `switched`.
        self._begin_outage = f"{self._report} AND epoch = %(epoch)s AND failed <= switched"
        self._end_outage = f"""
            UPDATE {_ROWS} SET failed = switched WHERE {mine} AND epoch = %(epoch)s"""
        self._kept = kept = micros(QUIET_LEASES * config.lease)
        self._name_node = f"""
            INSERT INTO {_REPORTS} (lock_id, claim, label, doorbell, expires)
            VALUES ('{self._id}', %(node)s, %(label)s, '', {now} + {kept})
            {on_conflict(vendor, "claim")} label = %(label)s, expires = {now} + {kept}"""
        self._reports = f"""
            SELECT label, expires - {now} FROM {_REPORTS}
            WHERE lock_id = '{self._id}' AND expires > {now} ORDER BY expires DESC"""

    def read(self, timeout: float | None) -> Row:
        if self.is_inert():
            return Row(self._newest, self._newest, math.inf, 0)
        row = self._database.run(
            lambda db: self._read.run(db, {"id": self._id}),
            timeout,
            urgent=bool(timeout),
            apart=True,
        )
        decided, epoch, age, quiet_for, has_failure = (int(value or 0) for value in row)
        self._newest = max(self._newest, epoch)
        return Row(decided, epoch, age / 1e6, quiet_for / 1e6, bool(has_failure))

    def decide(self, epoch: int, cause: str) -> None:
        if self.is_inert():
            return
        alias, fallback = self._config.alias, is_fallback(epoch)
        event = Event(
            kind=Event.Kind.SWITCHED,
            subject=alias,
            actor=str(this_process()),
            reason=cause,
            detail=f"to {repr(self._config.fallback) if fallback else 'its primary'}",
            switch=self._id,
            epoch=epoch,
            nonce=os.urandom(16).hex(),
        )
        now = self._database.run(server_time, apart=True)
        event.created_at = orm.stored(datetime.fromtimestamp(now, timezone.utc))
        if self._database.query(lambda using: orm.insert_once(using, event), apart=True):
            event._state.db = self._database.alias
            logger.warning(
                "%s switched %s (epoch %d): %s", self._config, event.detail, epoch, cause
            )
            # A slow receiver must not hold up the moves.
            send = partial(backend_switched.send_robust, Event, event=event, fallback=fallback)
            spawn("switch", send)

    def post(self, epoch: int) -> None:
        self._write(self._create, self._post, epoch=epoch)

    def report_failure(self, cause: str) -> None:
        if not self.is_inert():
            node, label = digest(self._id, conf.node()), json.dumps([str(this_process()), cause])
            self._write(self._report, self._name_node, node=node, label=label)

    def reports(self) -> list[Report]:
        """What keeps the cluster on the table: one report for each node, the latest first."""
        rows = self._database.run(lambda db: fetch(db, self._reports), apart=True)
        found = [(json.loads(label), (self._kept - int(left)) / 1e6) for label, left in rows]
        return [Report(label[0], label[1], max(age, 0)) for label, age in found]

    def begin_outage(self, epoch: int) -> None:
        self._write(self._create, self._begin_outage, epoch=epoch)

    def end_outage(self, epoch: int) -> None:
        self._write(self._end_outage, epoch=epoch)

    def _write(self, *statements: str, **params: object) -> None:
        def write(connection: Connection) -> None:
            for statement in statements:
                execute(connection, statement, params)

        self._database.run(write, apart=True)

    def is_inert(self) -> bool:
        """Renewals must not use a test case's connection behind its back, so it never switches."""
        if self.closed:
            raise LockUnavailable(f"The settings of {self._config} have changed.")
        return bool(testcases.current_test(self._database.alias))
