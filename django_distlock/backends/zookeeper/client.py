"""kazoo's client, with the changes that locks need. All use of its private parts is in this file.

kazoo's own calls take Python-level locks and swallow exceptions, so a signal in the middle of one
can wedge the client for every lock. Requests therefore go straight onto its queue.
"""

import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from django_distlock import conf
from django_distlock.common.mailbox import Mailbox
from django_distlock.common.text import describe

with conf.needs_extra("zookeeper"):
    from kazoo.client import KazooClient


class Client(KazooClient):  # type: ignore[misc]
    def prepare(
        self, timeout: float, on_grant: Callable[[float], None], on_failure: Callable[[str], None]
    ) -> None:
        """Each handshake ends in the session timeout that was granted, or in a cause of failure."""
        # Our watches never block, so a wake-up need not pass through another thread.
        self.handler.dispatch_callback = lambda callback: callback.func(*callback.args)
        self._limit_handshakes(timeout / min(len(self.hosts), 3))
        if self.use_ssl:
            self._drain_tls_records()
        connect = self._connection._connect

        def connect_and_report(*args: Any) -> Any:
            try:
                timeouts = connect(*args)
            except Exception as error:
                silent = isinstance(error, self.handler.timeout_exception)
                on_failure("" if silent else describe(error))
                raise
            on_grant(timeouts[0] * 1.5 / 1000)  # kazoo keeps only two thirds of it
            return timeouts

        self._connection._connect = connect_and_report

    @property
    def session_id(self) -> int | None:
        return self._session_id  # type: ignore[no-any-return]

    @property
    def link(self) -> socket.socket | None:
        return self._connection._socket  # type: ignore[no-any-return]

    @property
    def is_running(self) -> bool:
        thread = self._connection._connection_routine
        return bool(thread and thread.is_alive())

    def enqueue(self, requests: Sequence[Any]) -> Mailbox[Any]:
        """Where the results or errors will come, in the order of the requests."""
        doorbell, rings = self._connection._write_sock, b"\0" * len(requests)
        if doorbell is None:
            raise OSError("the client was closed")
        replies: Mailbox[Any] = Mailbox()
        async_result = SimpleNamespace(set=replies.put, set_exception=replies.put)
        work = [(request, async_result) for request in requests]
        try:
            self._queue.extend(work)
            doorbell.send(rings)
        except BaseException:
            doorbell.send(rings)  # kazoo sends one request for each byte, and ignores spare ones
            raise
        return replies

    def _limit_handshakes(self, limit: float) -> None:
        """kazoo would give a silent host most of the session timeout before it tried the next."""
        dial, invoke = self.handler.create_connection, self._connection._invoke
        self.handler.create_connection = lambda **options: dial(**options | {"timeout": limit})
        self._connection._invoke = lambda _, *args, **options: invoke(limit, *args, **options)

    def _drain_tls_records(self) -> None:
        """One record can hold several replies, and kazoo's select() sees only the first."""
        connection = self._connection
        read = connection._read_socket

        def read_all(timeout: float) -> Any:
            while not (closing := read(timeout)) and connection._socket.pending():
                pass
            return closing

        connection._read_socket = read_all


def hang_up(link: socket.socket | None) -> None:
    """Move on from a silent host. kazoo would notice it only after the leases had run out."""
    if link:
        with suppress(OSError):
            socket.socket.shutdown(link, socket.SHUT_RDWR)  # beneath TLS, which is not thread-safe
