"""A process's ZooKeeper session. Its client starts on a background thread, away from signals."""

import time
from collections.abc import Callable, Sequence
from queue import Empty
from typing import Any

from django_distlock import conf
from django_distlock.backends.zookeeper.client import Client, hang_up
from django_distlock.common.clock import monotonic, valid_until
from django_distlock.common.pool import Pool
from django_distlock.common.text import describe
from django_distlock.common.threads import OnDemand, spawn
from django_distlock.errors import LockUnavailable

with conf.needs_extra("zookeeper"):
    from kazoo import exceptions

_IN_FLIGHT = 16  # kazoo is woken through a socket, whose buffer a crowd would overflow
# Outcomes of a request, as opposed to faults.
_ANSWERS = (exceptions.NoNodeError, exceptions.NodeExistsError, exceptions.NotEmptyError)


class Denied(LockUnavailable):
    """An ACL forbids the request."""


class Session:
    def __init__(self, config: conf.AliasConfig, arguments: dict[str, Any], timeout: float) -> None:
        self._config, self._arguments, self._timeout = config, arguments, timeout
        self._client: Client | None = None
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
        return client.session_id if client else None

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

    def _replace_client(self, new: Client | None) -> None:
        client, self._client = self._client, new
        if client:
            spawn("zookeeper", _stop, client)

    def _ask(self, _: object, requests: Sequence[Any], timeout: float) -> list[Any]:
        deadline = monotonic() + timeout
        client = self._connected_client(deadline, timeout)
        link, sent = client.link, monotonic()
        try:
            replies = client.enqueue(requests)
        except OSError as error:
            raise self._unavailable(describe(error)) from None
        results = []
        for _ in requests:
            try:
                result = replies.get(timeout=deadline - monotonic())
            except Empty:
                if self._last_alive < sent:
                    hang_up(link)
                raise self._unavailable(f"no answer in {timeout:g} s") from None
            for part in result if isinstance(result, list) else (result,):
                _raise_fault(part, part is not result, self._unavailable)
            results.append(result)
        self._last_alive = monotonic()
        return results

    def _connected_client(self, deadline: float, timeout: float) -> Client:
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

    def _is_hopeless(self, client: Client | None) -> bool:
        # A server that came back empty turns away, for ever, a client that has seen later data.
        return (
            client is None
            or not client.is_running
            or monotonic() > self._last_alive + self.granted + self._timeout
        )

    def _start(self) -> None:
        old = self._client
        if self.closed or (old and old.connected) or not self._is_hopeless(old):
            return
        client = Client(**self._arguments)
        client.prepare(self._timeout, self._note_grant, self._note_failure)
        client.add_listener(self._note_life)
        client.start_async()
        self._last_alive = monotonic()
        self._replace_client(client)
        if self.closed:  # meanwhile
            self.close()

    def _note_grant(self, timeout: float) -> None:
        self._connect_failure, self.granted = "", timeout

    def _note_failure(self, cause: str) -> None:
        self._connect_failure = cause

    def _note_life(self, state: str) -> None:
        self._last_alive = monotonic()

    def _unavailable(self, cause: str) -> LockUnavailable:
        return LockUnavailable(f"ZooKeeper of {self._config}: {cause}.")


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


def _stop(client: Client) -> None:
    client.stop()
    client.close()
