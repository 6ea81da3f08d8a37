"""Noticing a lease that nobody is going to release.

A signal handler can raise just as `__exit__` is entered, before any `try` in it, or in the middle
of a COMMIT. The release is then skipped, and the renewer would keep the lock for ever. So each
lease has a `Lifetime`, and the renewer releases a lease whose lifetime is over.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from threading import get_ident
from typing import TYPE_CHECKING, Any, NamedTuple

from django_distlock.db import testcases
from django_distlock.db.sql import Connection
from django_distlock.locks import transactions

if TYPE_CHECKING:
    from django_distlock.locks.lease import Lease

# A weak reference to an object that lives as long as a `with` block or a job's run. Always pass
# it as a weak reference: a traceback keeps locals alive, so a strong one would keep the lock.
Block = Callable[[], object]


class Lifetime(NamedTuple):
    """What a lease must not outlive."""

    block: Block | None = None
    test: object = None  # the test case that it was acquired in
    commits: Sequence[Connection] = ()  # the transactions that its release is waiting for

    @property
    def is_over(self) -> bool:
        return bool(
            (self.block and self.block() is None)
            or (self.commits and transactions.have_ended(list(self.commits)))
            or (self.test and not testcases.is_running(self.test))
        )


class WithBlocks:
    """The `with` blocks that are open on one `Lock` object, in any thread."""

    def __init__(self) -> None:
        self._open: dict[Lease, Block] = {}  # innermost last
        self._starting: dict[int, Block] = {}  # by thread

    def note_start(self, block: Block) -> None:
        self._starting[get_ident()] = block

    def starting_block(self) -> Block | None:
        """The `with` statement that is calling `__enter__`. None if something else is."""
        block = self._starting.pop(get_ident(), None)
        return block if block and block() else None

    def add(self, lease: "Lease", block: Block) -> None:
        self._open[lease] = block

    def discard(self, lease: "Lease") -> None:
        self._open.pop(lease, None)

    def release(self, lease: "Lease") -> None:
        self.discard(lease)
        lease.release()

    def leases(self) -> list["Lease"]:
        """The leases of the open blocks, innermost last. Those of abandoned blocks are released."""
        if len(self._open) > 1:
            for lease, block in self._open.copy().items():
                if block() is None:
                    self.release(lease)
        return list(self._open)


class ExitPerStatement:
    """Gives each `with` statement an `__exit__` object of its own, to serve as its `Block`.

    Python looks `__exit__` up before it calls `__enter__`, and drops it when the block ends.
    """

    def __init__(self, method: Callable[..., None]) -> None:
        self._method = method

    def __get__(self, lock: Any, cls: object = None) -> Callable[..., None]:
        if lock is None:
            return self._method
        bound = partial(self._method, lock)
        lock._blocks.note_start(weakref.ref(bound))
        return bound
