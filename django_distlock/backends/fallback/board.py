"""The switch, in the ledger's database: an Event decides each epoch, and a row times it."""

import logging
import math
import os
from datetime import datetime, timezone
from functools import partial

from django_distlock import conf
from django_distlock.backends.fallback.switch import Row, is_fallback
from django_distlock.backends.holder import this_process
from django_distlock.common.text import digest
from django_distlock.common.threads import spawn
from django_distlock.db import borrowing, orm
from django_distlock.db.prepared import Script
from django_distlock.db.private import private_database
from django_distlock.db.sql import NOW, Connection, execute, on_conflict, server_time
from django_distlock.errors import LockUnavailable
from django_distlock.models import Event, SwitchRow
from django_distlock.signals import backend_switched

logger = logging.getLogger("django_distlock")

_ROWS, _EVENTS = SwitchRow._meta.db_table, Event._meta.db_table


class DatabaseBoard:
    def __init__(self, config: conf.AliasConfig) -> None:
        self._config, self._id = config, digest(config.prefix, config.alias)
        self._database = private_database(conf.ledger_database())
        self._newest, self.closed = 0, False
        vendor, mine = self._database.vendor, f"id = '{self._id}'"
        now = NOW[vendor]
        self._read = Script(f"""
            SELECT decided, epoch, {now} - switched, {now} - failed
            FROM (SELECT MAX(epoch) AS decided FROM {_EVENTS} WHERE switch = %(id)s) events
            LEFT JOIN {_ROWS} ON id = %(id)s""")
        self._create = f"""
            INSERT INTO {_ROWS} (id, epoch, switched, failed) VALUES ('{self._id}', 0, 0, 0)
            {on_conflict(vendor, "id")} {mine}"""
        self._post = f"""
            UPDATE {_ROWS} SET switched = {now}, failed = {now}, epoch = %(epoch)s
            WHERE {mine} AND epoch < %(epoch)s"""
        self._report = f"UPDATE {_ROWS} SET failed = {now} WHERE {mine}"

    def read(self, timeout: float | None) -> Row:
        if self._is_inert():
            return Row(self._newest, self._newest, math.inf, 0)
        row = self._database.run(
            lambda db: self._read.run(db, {"id": self._id}),
            timeout,
            urgent=bool(timeout),
            apart=True,
        )
        decided, epoch, age, quiet_for = (int(value or 0) for value in row)
        self._newest = max(self._newest, epoch)
        return Row(decided, epoch, age / 1e6, quiet_for / 1e6)

    def decide(self, epoch: int, cause: str) -> None:
        if self._is_inert():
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
        def post(connection: Connection) -> None:
            execute(connection, self._create)
            execute(connection, self._post, {"epoch": epoch})

        self._database.run(post, apart=True)

    def report_failure(self) -> None:
        if not self._is_inert():
            self._database.run(lambda db: execute(db, self._report), apart=True)

    def _is_inert(self) -> bool:
        """Renewals must not use a test case's connection behind its back, so it never switches."""
        if self.closed:
            raise LockUnavailable(f"The settings of {self._config} have changed.")
        return bool(borrowing.wrapping_test(self._database.alias))
