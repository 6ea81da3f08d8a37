"""The backend contract.

Each name has a queue of claims, and the first one holds the lock. Every call is safe to repeat,
since a reply can be lost, and raises LockUnavailable if the server gives no timely answer.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypeVar

from django.core import checks
from django.core.checks import CheckMessage

from django_distlock import conf
from django_distlock.backends.holder import Holder, read_label, this_process, write_label
from django_distlock.db.sql import Connection
from django_distlock.errors import LockUnavailable
from django_distlock.errors import Refused as Refused

T = TypeVar("T")


class OverLimit(Refused):
    """This process has reached a cap of ours. The server is well, so a fallback must not switch."""


@dataclass(slots=True, eq=False)
class Claim:
    name: str
    label: str = ""
    lease: float = 0
    # Called, from any thread, when a waiting claim should be made again. Never blocks.
    wake: Callable[[], object] = lambda: None
    id: str = field(default_factory=lambda: os.urandom(16).hex())
    # The backend's own notes on this claim.
    state: Any = None


class Grant(NamedTuple):
    token: int
    until: float  # on `clock.monotonic`: nobody else is granted the lock before then
    epoch: int = 0


class Busy(NamedTuple):
    """The claim in the way (the holder's, else a waiter's), and when to ask again."""

    claim_id: str
    label: str | bytes
    retry_in: float  # negative if waiting cannot help
    ahead: int = 0


class RetryLater(NamedTuple):
    """The server is well but cannot say yet. A wait that ends here is LockUnavailable."""

    reason: str
    retry_in: float
    paused: bool = False  # nobody is granted anything for now, and that will end by itself


class LockState(NamedTuple):
    name: str
    claim_id: str
    holder: Holder
    token: int
    held_for: float
    expires_in: float | None
    waiters: int
    revoked: bool

    @classmethod
    def from_row(cls, label: str | bytes, claim_id: str, *numbers: int) -> "LockState":
        """From a backend that keeps its times in microseconds."""
        (name, holder), (token, held, left, waiters, revoked) = read_label(label), numbers
        return cls(name, claim_id, holder, token, held / 1e6, left / 1e6, waiters, bool(revoked))


def batches(items: Sequence[T], size: int = 500) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


class Backend(ABC):
    option_names: ClassVar[Sequence[str]] = ()

    def __init__(self, config: conf.AliasConfig) -> None:
        """Raise SettingError for a bad option. Open no connection."""
        self.config = config
        self.timeout = config.timeout
        self.options = conf.known_keys(config.options, self.option_names, f"{config}['OPTIONS']")

    @abstractmethod
    def claim(self, claim: Claim, *, queue: bool) -> Grant | Busy | RetryLater:
        """Take the lock if it is this claim's turn. With `queue`, join or stay in the line."""

    @abstractmethod
    def renew(self, claims: Sequence[Claim], timeout: float) -> dict[str, float]:
        """The new `until` by claim id. Claims that are gone or revoked are left out."""

    @abstractmethod
    def holds(self, claim: Claim) -> bool:
        """Whether the claim holds its lock, unrevoked, right now."""

    @abstractmethod
    def release(self, claim: Claim) -> None:
        """Remove the claim, held or waiting, and wake the next. Needs only its name and id."""

    @abstractmethod
    def revoke(self, name: str, claim_id: str) -> bool:
        """Refuse this holder's renewals from now on. False if it is not the holder."""

    @abstractmethod
    def inspect(self, name: str | None = None) -> list[LockState]:
        """The held locks, or the one of that name."""

    def prune(self) -> Iterator[int]:
        """Remove what idle names left behind, yielding the size of each batch."""
        yield from ()

    def abandon(self, claim: Claim) -> None:  # noqa: B027
        """Let the claim lapse, without waiting on the server."""

    def is_blocked_by(self, connection: Connection) -> bool:
        """Whether transactions like the one on `connection` keep others from releasing."""
        return False

    def check(self) -> list[CheckMessage]:
        return []

    def check_server(self) -> list[CheckMessage]:
        """Checks that need a connection, for `check --deploy`."""
        try:
            self._try_locks()
        except Refused as error:
            hint = "Give the locks' user the rights that docs/deploying.md lists, on one primary."
            problem = f"{self.config} cannot take a lock. {error}"
            return [checks.Error(problem, hint, id="django_distlock.E011")]
        except LockUnavailable as error:
            hint = "Run this check where the server can be reached, and after `migrate`."
            problem = f"{self.config} could not be tried. {error}"
            return [checks.Warning(problem, hint, id="django_distlock.W006")]
        return []

    def close(self) -> None:  # noqa: B027
        pass

    def _try_locks(self) -> None:
        """Do all that holders and waiters do. Two names, since a Redis Cluster serves one alone."""
        first, second = (f"distlock:check:{os.urandom(8).hex()}" for _ in range(2))
        waiter, *holders = (
            Claim(name, write_label(name, this_process()), self.config.lease)
            for name in (first, first, second)
        )
        with ExitStack() as releases:
            releases.callback(self.abandon, waiter)
            for claim in holders:
                releases.callback(self.abandon, claim)
                if isinstance(answer := self.claim(claim, queue=False), RetryLater):
                    raise LockUnavailable(answer.reason)
            self.claim(waiter, queue=True)
            self.renew(holders, self.timeout)
            self.holds(holders[0])
            self.inspect(first)
            for claim in (*holders, waiter):
                self.release(claim)
            releases.pop_all()
