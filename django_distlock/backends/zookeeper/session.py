"""A process's ZooKeeper session.

kazoo's own calls take Python-level locks and swallow exceptions, so a signal in the middle of one
can wedge the client for every lock. Requests therefore go straight onto its queue, and the client
is started and replaced on a background thread. All use of kazoo's private parts is in this file.
"""

import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from django_distlock import conf
from django_distlock.common.clock import monotonic, valid_until
from django_distlock.common.pool import Pool
from django_distlock.common.text import describe
from django_distlock.common.threads import OnDemand, spawn
from django_distlock.errors import LockUnavailable

with conf.needs_extra("zookeeper"):
    from kazoo import exceptions
    from kazoo.client import KazooClient

_IN_FLIGHT = 16  # kazoo is woken through a socket, whose buffer a crowd would overflow
# Outcomes of a request, as opposed to faults.
_ANSWERS = (exceptions.NoNodeError, exceptions.NodeExistsError, exceptions.NotEmptyError)


class Denied(LockUnavailable):
    """An ACL forbids the request."""


class _Replies:
    """Stands in for kazoo's AsyncResult. Replies come in the order of their requests."""

    def __init__(self) -> None:
        self.queue: SimpleQueue[Any] = SimpleQueue()
        self.set = self.set_exception = self.queue.put


class Session:
    def __init__(self, config: conf.AliasConfig, arguments: dict[str, Any], timeout: float) -> None:
        self._config, self._arguments, self._timeout = config, arguments, timeout
        self._client: Any = None
        self.closed = False
        self._last_alive = 0.0
        self._connect_failure = ""
        self.granted = config.lease  # the session timeout that the server granted
        self._confirmed = (0, 0.0)
        self._gate = Pool(object, lambda _: None, _IN_FLIGHT)
        self._starter = OnDemand("zookeeper", self._start, lambda: False)

    @property
    def id(self) -> int | None:
        client = self._client
        return client and client._session_id  # type: ignore[no-any-return]

    def confirm(self, session_id: int, sent: float) -> None:
        """Note that a write, which only a quorum can answer, succeeded in that session."""
        if self._confirmed[0] != session_id or self._confirmed[1] < sent:
            self._confirmed = (session_id, sent)

    def confirmed_at(self, session_id: int) -> float:
        confirmed_id, sent = self._confirmed
        return sent if confirmed_id == session_id == self.id else -self.granted

    def valid_until(self, sent: float) -> float:
        # The leader learns of our requests from our server's heartbeats, and may have missed the
        # last. The one before is at most a third of the timeout older, since kazoo pings.
        return valid_until(sent, self.granted * 2 / 3)

    def ask(self, *requests: Any, urgent_timeout: float | None = None) -> list[Any]:
        """Send the requests in one round trip. "No such node" and the like are returned."""
        if urgent_timeout is not None:
            return self._ask(None, requests, min(urgent_timeout, self._timeout))
        replies: list[Any] = self._gate.use(self._ask, requests, self._timeout)
        return replies

    def connect(self) -> None:
        if not (self._client and self._client.connected):
            self.ask()

    def close(self) -> None:
        self.closed = True
        self._replace_client(None)

    def _replace_client(self, new: Any) -> None:
        client, self._client = self._client, new
        if client:
            spawn("zookeeper", _stop, client)

    def _ask(self, _: object, requests: Sequence[Any], timeout: float) -> list[Any]:
        deadline, replies = monotonic() + timeout, _Replies()
        client = self._connected_client(deadline, timeout)
        link, sent = client._connection._socket, monotonic()
        _enqueue(client, [(request, replies) for request in requests], self._unavailable)
        results = []
        for _ in requests:
            try:
                result = replies.queue.get(timeout=max(deadline - monotonic(), 0))
            except Empty:
                if self._last_alive < sent:
                    _hang_up(link)
                raise self._unavailable(f"no answer in {timeout:g} s") from None
            for part in result if isinstance(result, list) else (result,):
                _raise_fault(part, part is not result, self._unavailable)
            results.append(result)
        self._last_alive = monotonic()
        return results

    def _connected_client(self, deadline: float, timeout: float) -> Any:
        while True:
            client = self._client
            if client and client.connected:
                return client
            if self.closed:
                raise self._unavailable("the client was closed")
            if self._is_hopeless(client):
                self._starter.start()
            if monotonic() >= deadline:
                hosts, cause = self._arguments["hosts"], self._connect_failure or "no answer"
                raise self._unavailable(f"no session with {hosts} in {timeout:g} s ({cause})")
            time.sleep(0.005)

    def _is_hopeless(self, client: Any) -> bool:
        # A server that came back empty turns away, for ever, a client that has seen later data.
        return (
            client is None
            or not (thread := client._connection._connection_routine)
            or not thread.is_alive()
            or monotonic() > self._last_alive + self.granted + self._timeout
        )

    def _start(self) -> None:
        old = self._client
        if self.closed or (old and old.connected) or not self._is_hopeless(old):
            return
        client = KazooClient(**self._arguments)
        # Our watches never block, so a wake-up need not pass through another thread.
        client.handler.dispatch_callback = lambda callback: callback.func(*callback.args)
        _limit_handshakes(client, self._timeout / min(len(client.hosts), 3))
        if client.use_ssl:
            _drain_tls_records(client._connection)
        connect = client._connection._connect

        def connect_and_note_outcome(*args: Any) -> Any:
            try:
                timeouts = connect(*args)
            except Exception as error:
                silent = isinstance(error, client.handler.timeout_exception)
                self._connect_failure = "" if silent else describe(error)
                raise
            self._connect_failure = ""
            self.granted = timeouts[0] * 1.5 / 1000  # kazoo keeps only two thirds of it
            return timeouts

        def note_time(state: str) -> None:
            self._last_alive = monotonic()

        client._connection._connect = connect_and_note_outcome
        client.add_listener(note_time)
        client.start_async()
        self._last_alive = monotonic()
        self._replace_client(client)
        if self.closed:  # meanwhile
            self.close()

    def _unavailable(self, cause: str) -> LockUnavailable:
        return LockUnavailable(f"ZooKeeper of {self._config}: {cause}.")


def _limit_handshakes(client: Any, limit: float) -> None:
    """kazoo would give a silent host most of the session timeout before it tried the next."""
    dial, invoke = client.handler.create_connection, client._connection._invoke
    client.handler.create_connection = lambda **options: dial(**options | {"timeout": limit})
    client._connection._invoke = lambda _, *args, **options: invoke(limit, *args, **options)


def _drain_tls_records(connection: Any) -> None:
    """One record can hold several replies, and kazoo's select() sees only the first."""
    read = connection._read_socket

    def read_all(timeout: float) -> Any:
        while not (closing := read(timeout)) and connection._socket.pending():
            pass
        return closing

    connection._read_socket = read_all


def _hang_up(link: socket.socket | None) -> None:
    """Move on from a silent host. kazoo would notice it only after the leases had run out."""
    if link:
        with suppress(OSError):
            socket.socket.shutdown(link, socket.SHUT_RDWR)  # beneath TLS, which is not thread-safe


def _enqueue(client: Any, work: list[Any], unavailable: Callable[[str], Exception]) -> None:
    doorbell, rings = client._connection._write_sock, b"\0" * len(work)
    if doorbell is None:
        raise unavailable("the client was closed")
    try:
        try:
            client._queue.extend(work)
            doorbell.send(rings)
        except BaseException:
            doorbell.send(rings)  # kazoo sends one request for each byte, and ignores spare ones
            raise
    except OSError as error:
        raise unavailable(describe(error)) from None


def _raise_fault(
    result: object, in_transaction: bool, unavailable: Callable[[str], Exception]
) -> None:
    if not isinstance(result, Exception) or isinstance(result, _ANSWERS):
        return
    if in_transaction and isinstance(
        result, (exceptions.RolledBackError, exceptions.RuntimeInconsistency)
    ):
        return
    hint = " (check USERNAME and PASSWORD)" if "Auth" in type(result).__name__ else ""
    error = unavailable(type(result).__name__ + hint)
    raise Denied(*error.args) if isinstance(result, exceptions.NoAuthError) else error


def _stop(client: Any) -> None:
    client.stop()
    client.close()
