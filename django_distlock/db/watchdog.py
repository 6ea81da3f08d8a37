"""Read timeouts for PostgreSQL, whose drivers wait for ever on a server that says nothing."""

import os
import socket
import time
from contextlib import suppress
from threading import RLock

from django_distlock.common.clock import monotonic
from django_distlock.common.process import per_process
from django_distlock.common.threads import OnDemand
from django_distlock.db.sql import Connection

_PERIOD = 0.05


class _Watchdog:
    def __init__(self) -> None:
        self._deadlines: dict[Connection, float] = {}
        # Held while hanging up, so that the descriptor cannot be closed and reused meanwhile.
        self._mutex = RLock()
        self._thread = OnDemand("watchdog", self._patrol, lambda: self._deadlines)

    def watch(self, connection: Connection, deadline: float) -> None:
        self._deadlines[connection] = deadline
        self._thread.start()

    def dismiss(self, connection: Connection) -> None:
        with self._mutex:
            self._deadlines.pop(connection, None)

    def _patrol(self) -> None:
        for _ in range(20):
            time.sleep(_PERIOD)
            with self._mutex:
                for connection, deadline in self._deadlines.copy().items():
                    if monotonic() > deadline and connection.connection is not None:
                        del self._deadlines[connection]
                        _hang_up(connection)


def _hang_up(connection: Connection) -> None:
    with (
        suppress(OSError, connection.Database.Error),  # type: ignore[attr-defined]
        socket.socket(fileno=os.dup(connection.connection.fileno())) as link,
    ):
        link.shutdown(socket.SHUT_RDWR)


watchdog = per_process(_Watchdog)
