"""Locks in Redis: each step is one Lua call, and a release pushes the grant to the next waiter."""

from collections.abc import Generator, Sequence
from contextlib import suppress
from functools import lru_cache
from urllib.parse import quote

from django.core import checks

from django_distlock import conf
from django_distlock.backends.base import Backend, Busy, Claim, Grant, LockState, batches
from django_distlock.backends.redis.client import Client, Script
from django_distlock.backends.redis.options import caches_that_share, server_settings
from django_distlock.backends.wakeups import Place, WakeupListener
from django_distlock.errors import LockUnavailable
from django_distlock.utils.clock import micros, monotonic, valid_until
from django_distlock.utils.text import digest

_CLAIM, _RELEASE, _HOLDS = (Script(name, one_line=True) for name in ("claim", "release", "holds"))
_RENEW, _REVOKE, _INSPECT = map(Script, ("renew", "revoke", "inspect"))


class RedisBackend(Backend):
    option_names = ("CACHE", "URL")

    def __init__(self, config: conf.AliasConfig) -> None:
        super().__init__(config)
        self._server = server_settings(config, self.options)
        self._client = Client(config, self._server, self.timeout)
        self._prefix = quote(config.prefix, safe=":")
        self._keys = lru_cache(256)(self._keys_of)
        self._doorbell = WakeupListener(self._listen)
        self._doorbell_key = f"{self._prefix}:doorbell:{self._doorbell.address}".encode()

    def claim(self, claim: Claim, *, queue: bool) -> Grant | Busy:
        place = claim.state = claim.state or Place()
        grant = place.grant(claim)
        if grant is None:
            if queue:
                self._doorbell.expect(claim)
            doorbell = self._doorbell_key if queue else b""
            args = (claim.id.encode(), claim.label.encode(), b"%d" % micros(claim.lease), doorbell)
            sent = monotonic()
            reply = self._client.run(_CLAIM, self._keys(claim.name), args)
            if not isinstance(reply, int):
                token, blocker, *numbers, label = reply.split(b" ", 4)
                left, ahead = map(int, numbers)
                place.refreshed, place.seen_token = sent, int(token)
                if queue:
                    self._doorbell.start()
                # The timer keeps the place, and finds a holder or waiter that has died.
                retry_in = min(claim.lease / 3, 2 + ahead / 10, left / 1e6 + 0.002 * (1 + ahead))
                return Busy(blocker.decode(), label, retry_in, ahead)
            grant = Grant(reply, valid_until(sent, claim.lease))
        self._doorbell.forget(claim)
        return grant

    def renew(self, claims: Sequence[Claim], timeout: float) -> dict[str, float]:
        renewed = {}
        for batch in batches(claims):
            keys = [self._keys(claim.name)[0] for claim in batch]
            args = [arg for c in batch for arg in (c.id.encode(), b"%d" % micros(c.lease))]
            sent = monotonic()
            gone = set(self._client.run(_RENEW, keys, args, urgent_timeout=timeout))
            for position, claim in enumerate(batch):
                if position not in gone:
                    renewed[claim.id] = valid_until(sent, claim.lease)
        return renewed

    def holds(self, claim: Claim) -> bool:
        return bool(self._client.run(_HOLDS, self._keys(claim.name), [claim.id.encode()]))

    def release(self, claim: Claim) -> None:
        self._doorbell.forget(claim)
        self._client.run(_RELEASE, self._keys(claim.name), [claim.id.encode()])

    def abandon(self, claim: Claim) -> None:
        self._doorbell.forget(claim)

    def revoke(self, name: str, claim_id: str) -> bool:
        return bool(self._client.run(_REVOKE, self._keys(name), [claim_id.encode()]))

    def inspect(self, name: str | None = None) -> list[LockState]:
        locks = self._scan() if name is None else [self._keys(name)[0]]
        states = []
        for batch in batches(locks):
            keys = [key for lock in batch for key in (lock, lock + b":line")]
            for label, claim_id, *rest in self._client.run(_INSPECT, keys, []):
                states.append(LockState.from_row(label, claim_id.decode(), *rest))
        return states

    def check(self) -> list[checks.CheckMessage]:
        return [
            checks.Warning(
                f"{self.config} shares a Redis database with the cache {alias!r}, "
                "whose clear() would free every lock.",
                "Give the locks a database number, and a cache alias, of their own.",
                id="django_distlock.W002",
            )
            for alias in caches_that_share(self._server)
        ]

    def check_server(self) -> list[checks.CheckMessage]:
        if problems := super().check_server():
            return problems
        with suppress(LockUnavailable):  # hosted servers forbid CONFIG
            reply = self._client.command(b"CONFIG", b"GET", b"maxmemory-policy")
            for policy in reply.values() if isinstance(reply, dict) else reply[1:]:
                if policy != b"noeviction":
                    problem = f"The Redis of {self.config} may evict locks ({policy.decode()})."
                    hint = "Set its maxmemory-policy to noeviction."
                    return [checks.Warning(problem, hint, id="django_distlock.W003")]
        return []

    def close(self) -> None:
        self._client.close()

    def _keys_of(self, name: str) -> tuple[bytes, bytes]:
        lock = f"{self._prefix}:lock:{{{digest(name)}}}".encode()  # braces: one cluster slot
        return lock, lock + b":line"

    def _scan(self) -> list[bytes]:
        pattern, cursor, found = f"{self._prefix}:lock:{{*}}".encode(), b"0", set()
        while True:
            cursor, keys = self._client.command(
                b"SCAN", cursor, b"MATCH", pattern, b"COUNT", b"1000"
            )
            found.update(keys)
            if cursor == b"0":
                return list(found)

    def _listen(self) -> Generator[list[str], None, None]:
        return self._client.pop_forever(self._doorbell_key)
