import weakref
from collections.abc import Callable
from functools import partial
from threading import get_ident
from types import TracebackType
from typing import TYPE_CHECKING, Any

from django_distlock.errors import LockBusy
from django_distlock.locks.acquiring import aacquire, acquire
from django_distlock.locks.lease import Lease
from django_distlock.locks.owner import current_scope
from django_distlock.locks.terms import LockOptions
from django_distlock.utils.durations import Duration
from django_distlock.utils.text import checked_name


class _PerStatement:
    """Gives each `with` statement an `__exit__` of its own, whose life is that of the block.

    A signal can strike on entry to `__exit__`, where no `try` can catch it. The renewer then sees
    that this object is gone, and releases the lease.
    """

    def __init__(self, method: Callable[..., None]) -> None:
        self._method = method

    def __get__(self, lock: "Lock | None", owner: object = None) -> Callable[..., None]:
        if lock is None:
            return self._method
        bound = partial(self._method, lock)
        lock._next_exit[get_ident()] = weakref.ref(bound)  # `with` looks it up before entering
        return bound


class Lock:
    """A named lock across processes and hosts. One object may be reused and shared by threads.

    `wait` is how long to queue (`None` for ever), `lease` how long the lock outlives a dead
    holder, `max_hold` how long a live one may keep it, and `backend` an alias of DISTLOCK.
    """

    def __init__(
        self,
        name: str,
        *,
        wait: Duration | None = 60,
        lease: Duration | None = None,
        max_hold: Duration | None = None,
        backend: str = "default",
    ) -> None:
        self._name = checked_name(name)
        self._terms = LockOptions.parse(wait, lease, max_hold, backend)
        self._entered: list[Lease] = []
        self._next_exit: dict[int, Callable[[], Any]] = {}

    def __repr__(self) -> str:
        return f"<Lock {self._name!r}>"

    def acquire(self) -> Lease:
        return acquire(self._name, self._terms)

    async def aacquire(self) -> Lease:
        return await aacquire(self._name, self._terms)

    def try_acquire(self) -> Lease | None:
        try:
            return acquire(self._name, self._terms._replace(wait=0))
        except LockBusy:
            return None

    def __enter__(self) -> Lease:
        lease, next_exit = None, self._next_exit.pop(get_ident(), None)
        try:
            block = next_exit if next_exit and next_exit() else weakref.ref(self)
            lease = acquire(self._name, self._terms, block)
            self._entered.append(lease)
            return lease
        except BaseException:
            if lease:
                self._leave(lease)
            raise

    def __exit__(
        self,
        exc_type: type[BaseException] | None,
        exc: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        lease = None
        try:
            lease = self._innermost()
            self._leave(lease)
        except BaseException:
            self._leave(lease or self._innermost())
            raise
        if exc_type is None and lease._was_lost:
            raise lease._error()

    if not TYPE_CHECKING:
        __exit__ = _PerStatement(__exit__)

    async def __aenter__(self) -> Lease:
        lease = await aacquire(self._name, self._terms, weakref.ref(self))
        self._entered.append(lease)
        return lease

    async def __aexit__(
        self,
        exc_type: type[BaseException] | None,
        exc: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        lease = self._innermost()
        self._entered.remove(lease)
        await lease.arelease()
        if exc_type is None and lease._was_lost:
            raise lease._error()

    def _innermost(self) -> Lease:
        entered = self._entered.copy()
        if len(entered) > 1:
            for orphan in [lease for lease in entered if lease._block and not lease._block()]:
                entered.remove(orphan)
                self._leave(orphan)
            scope = current_scope()
            entered = [lease for lease in entered if lease._scope is scope] or entered
        return entered[-1]

    def _leave(self, lease: Lease) -> None:
        if lease in self._entered:
            self._entered.remove(lease)
        lease.release()


def current_lease() -> Lease | None:
    """The innermost lease of this thread or task."""
    lease: Lease | None = next(reversed(current_scope().leases.copy()), None)
    return lease
