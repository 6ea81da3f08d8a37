"""Locks in Redis: each step is one Lua call, and a release pushes the grant to the next waiter."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from urllib.parse import quote

from django.core import checks

from django_distlock import conf
from django_distlock.backends.base import NAMED_WAITERS, Backend, Busy, Claim, Grant, LockState
from django_distlock.backends.redis.client import LuaScript, RedisClient
from django_distlock.backends.redis.options import caches_that_share, server_settings
from django_distlock.backends.wakeups import WaiterState, WakeupListener
from django_distlock.errors import LockUnavailable
from django_distlock.utils.batches import batches
from django_distlock.utils.clock import micros, monotonic, valid_until
from django_distlock.utils.text import digest

_CLAIM, _RELEASE, _HOLDS = map(LuaScript, ("claim", "release", "holds"))
_RENEW, _REVOKE, _INSPECT = map(LuaScript, ("renew", "revoke", "inspect"))
_QUEUE_SUFFIX = b":line"
_PUSH_BRIEFLY = b"redis.call('RPUSH', KEYS[1], '') redis.call('PEXPIRE', KEYS[1], 10000)"


class RedisClaim(Claim):
    """A claim that is a field of the lock's hash. lua/common.lua describes the keys."""

    backend: "RedisBackend"

    def __post_init__(self) -> None:
        self.keys = self.backend.keys(self.name)
        self.waiter = WaiterState(self.wake)

    def poll(self, *, queue: bool) -> Grant | Busy:
        answer = self.waiter.pushed_grant(self.lease) or self._ask(queue)
        if isinstance(answer, Grant):
            self.backend.listener.forget(self.id)
        elif queue:
            self.backend.listener.start()
        return answer

    def holds(self) -> bool:
        return bool(self.backend.client.run(_HOLDS, self.keys, [self.id.encode()]))

    def release(self) -> None:
        self.abandon()
        self.backend.client.run(_RELEASE, self.keys, [self.id.encode()])

    def abandon(self) -> None:
        self.backend.listener.forget(self.id)

    def _ask(self, queue: bool) -> Grant | Busy:
        if queue:
            self.backend.listener.expect(self.id, self.waiter)
        wakeup_key = self.backend.wakeup_key if queue else b""
        args = (self.id.encode(), self.label.encode(), b"%d" % micros(self.lease), wakeup_key)
        sent = monotonic()
        reply = self.backend.client.run(_CLAIM, self.keys, args)
        if isinstance(reply, int):
            return Grant(reply, valid_until(sent, self.lease))
        self.waiter.seen_token, busy = read_busy(reply, self.lease)
        self.waiter.refreshed_at = sent
        return busy


def read_busy(reply: bytes, lease: float) -> tuple[int, Busy]:
    """The lock's last token and the claim in the way, from a refusal of lua/claim.lua."""
    token, rival_id, micros_left, waiters_ahead, label = reply.split(b" ", 4)
    # Polling keeps our place, and finds out when a holder or a waiter has died.
    expires_in, ahead = int(micros_left) / 1e6, int(waiters_ahead)
    retry_in = min(lease / 3, 2 + ahead / 10, expires_in + 0.002 * (1 + ahead))
    return int(token), Busy(rival_id.decode(), label, retry_in, ahead)


class RedisBackend(Backend):
    """Keeps locks in Redis 5 or later, alone or under Sentinel. It needs the extra `redis`.

    Give one of two options: `URL`, or `CACHE`, an alias of `CACHES` that uses django-redis.

    Example:
        ::

            DISTLOCK = {
                "default": {
                    "BACKEND": "django_distlock.backends.redis.RedisBackend",
                    "OPTIONS": {"URL": "redis://redis:6379/1"},
                },
            }
    """

    option_names = ("CACHE", "URL")
    claim_class = RedisClaim

    def __init__(self, config: conf.AliasConfig) -> None:
        super().__init__(config)
        self._server = server_settings(config, self.options)
        self._prefix = quote(config.prefix, safe=":")
        self.client = RedisClient(config, self._server, self.timeout)
        self.keys = lru_cache(256)(self._keys_of)
        self.listener = WakeupListener(lambda: self.client.pop_forever(self.wakeup_key))
        self.wakeup_key: bytes = f"{self._prefix}:doorbell:{self.listener.address}".encode()

    def renew(self, claims: Sequence[RedisClaim], timeout: float) -> dict[str, float]:
        renewed = {}
        for batch in batches(claims):
            keys = [claim.keys[0] for claim in batch]
            args = [arg for c in batch for arg in (c.id.encode(), b"%d" % micros(c.lease))]
            sent = monotonic()
            gone = set(self.client.run(_RENEW, keys, args, renewal_timeout=timeout))
            for position, claim in enumerate(batch):
                if position not in gone:
                    renewed[claim.id] = valid_until(sent, claim.lease)
        return renewed

    def evict(self, name: str, claim_id: str) -> None:
        self.client.run(_RELEASE, self.keys(name), [claim_id.encode()])

    def revoke(self, name: str, claim_id: str) -> bool:
        return bool(self.client.run(_REVOKE, self.keys(name), [claim_id.encode()]))

    def inspect(self, name: str | None = None) -> list[LockState]:
        locks = self._scan() if name is None else [self.keys(name)[0]]
        states = []
        for batch in batches(locks):
            keys = [key for lock in batch for key in (lock, lock + _QUEUE_SUFFIX)]
            for label, claim_id, *rest in self.client.run(_INSPECT, keys, [b"%d" % NAMED_WAITERS]):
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
            reply = self.client.command(b"CONFIG", b"GET", b"maxmemory-policy")
            for policy in reply.values() if isinstance(reply, dict) else reply[1:]:
                if policy != b"noeviction":
                    problem = f"The Redis of {self.config} may evict locks ({policy.decode()})."
                    hint = "Set its maxmemory-policy to noeviction."
                    return [checks.Warning(problem, hint, id="django_distlock.W003")]
        return []

    def close(self) -> None:
        self.client.close()

    def _try_locks(self) -> None:
        """Also send the commands that only a listing, a wake-up or a restarted server needs."""
        super()._try_locks()
        key = b"%s:%s" % (self.wakeup_key, os.urandom(8).hex().encode())
        self.client.command(b"SCAN", b"0", b"MATCH", key)
        self.client.command(b"LPOP", key)
        self.client.command(b"EVAL", _PUSH_BRIEFLY, b"1", key)  # so that BLPOP need not wait
        self.client.command(b"BLPOP", key, b"1")

    def _keys_of(self, name: str) -> tuple[bytes, bytes]:
        """The keys of a lock and of its queue. The braces put both in one slot of a cluster."""
        lock = f"{self._prefix}:lock:{{{digest(name)}}}".encode()
        return lock, lock + _QUEUE_SUFFIX

    def _scan(self) -> list[bytes]:
        pattern, cursor, found = f"{self._prefix}:lock:{{*}}".encode(), b"0", set()
        while True:
            cursor, keys = self.client.command(
                b"SCAN", cursor, b"MATCH", pattern, b"COUNT", b"1000"
            )
            found.update(keys)
            if cursor == b"0":
                return list(found)
