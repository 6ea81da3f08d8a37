from types import TracebackType

from django_distlock.common.durations import Duration
from django_distlock.common.text import checked_name
from django_distlock.errors import LockBusy
from django_distlock.locks.contender import acquire
from django_distlock.locks.lease import Lease
from django_distlock.locks.scope import current_scope
from django_distlock.locks.terms import Terms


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
        self._terms = Terms.parse(wait, lease, max_hold, backend)
        self._entered: list[Lease] = []

    def __repr__(self) -> str:
        return f"<Lock {self._name!r}>"

    def acquire(self) -> Lease:
        return acquire(self._name, self._terms)

    def try_acquire(self) -> Lease | None:
        try:
            return acquire(self._name, self._terms._replace(wait=0))
        except LockBusy:
            return None

    def __enter__(self) -> Lease:
        lease = None
        try:
            lease = acquire(self._name, self._terms, self)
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

    def _innermost(self) -> Lease:
        entered = self._entered.copy()
        if len(entered) > 1:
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
