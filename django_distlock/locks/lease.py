import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from threading import current_thread

from django_distlock.db import testcases
from django_distlock.db.sql import Connection, blocks_other_connections
from django_distlock.errors import LockLost, LockUnavailable
from django_distlock.locks import transactions
from django_distlock.locks.hold import Hold
from django_distlock.locks.owner import Scope
from django_distlock.locks.renewer import GONE, renewer
from django_distlock.locks.row_lock import guarded_transaction
from django_distlock.signals import lease_lost
from django_distlock.utils.aio import in_transactions_thread
from django_distlock.utils.durations import Duration, optional_seconds
from django_distlock.utils.logs import BackgroundLogger
from django_distlock.utils.threads import in_background

logger = logging.getLogger("django_distlock")

# A weak reference, even on its way here: a traceback could keep any frame's variables alive.
Block = Callable[[], object] | None


class Lease:
    """One acquisition of a lock. It may be handed to other threads."""

    def __init__(self, hold: Hold, scope: Scope, block: Block = None) -> None:
        self._hold, self._scope, self._test = hold, scope, scope.test
        self._block = block
        self._callbacks: list[Callable[[Lease], object]] = []
        self._pending: list[Connection] = []  # the transactions that it is kept for
        self._released = False
        self._was_lost = False

    def __repr__(self) -> str:
        return f"<Lease on {self._hold.claim.name!r}, token {self.token}>"

    @property
    def token(self) -> int:
        """`(epoch, token)` rises with each grant of a name."""
        return self._hold.token

    @property
    def epoch(self) -> int:
        return self._hold.epoch

    @property
    def lost(self) -> bool:
        """Whether another process may hold the lock by now. Lost is final."""
        if self._released:
            return self._was_lost
        self._hold.threads.add(current_thread())
        return self._hold.lost or self._inherited

    def check(self) -> None:
        """Raise LockLost unless the lease is valid. This asks no server."""
        if self._released or self.lost:
            raise self._error()

    def on_lost(self, fn: Callable[["Lease"], object]) -> None:
        """Call `fn(lease)` once, on a background thread; or at once if it is lost already."""
        if not callable(fn):
            raise TypeError(f"on_lost needs a callable that takes the lease, not {fn!r}.")
        self._callbacks.append(fn)
        if self.lost:
            self._run_callbacks()

    def atomic(
        self, *, using: str | None = None, wait: Duration | None = 60
    ) -> AbstractContextManager[None]:
        """A transaction that only the current holder can begin or commit."""
        return self._atomic(using, optional_seconds(wait, "wait"))

    def release(self) -> None:
        """Let go, once any transaction that is open on this thread has ended. Safe to repeat."""
        try:
            self._release()
        except BaseException:
            self._release()  # a signal must not leave the claim renewed for ever
            raise

    async def arelease(self) -> None:
        executor = f"holders-{self._hold.backend.config.alias}"
        await in_transactions_thread(self.release, executor=executor)

    @contextmanager
    def _atomic(
        self, using: str | None, wait: float | None, *, durable: bool = False
    ) -> Iterator[None]:
        hold = self._hold
        self.check()
        with guarded_transaction(hold.claim.name, using, wait, durable=durable):
            # Asked under the row lock: whoever is granted the lock next must queue behind us.
            if not hold.backend.holds(hold.claim):
                hold.lose(GONE)
                renewer().release_later(hold)
            self.check()
            yield
            if hold.lost or hold.ended_at is not None:
                raise self._error()

    def _release(self) -> None:
        if self._released or self._inherited:
            return
        hold = self._hold
        self._was_lost = hold.lost
        if self._was_lost:
            hold.announce_loss()
        self._scope.leases.pop(self, None)
        if pending := transactions.open_transactions():
            transactions.after(pending, self._drop)
            self._block, self._pending = None, pending
            if len(pending) == 1 and hold.backend.is_blocked_by(pending[0]):
                transactions.before_commit(pending[0], self._release_with_commit)
        else:
            self._drop()
        self._released = True

    def _release_with_commit(self) -> None:
        """On SQLite the next transaction may begin first, and block a release that comes later."""
        hold = self._hold
        last = all(getattr(lease, "_pending", None) == self._pending for lease in hold.leases)
        connection = self._pending[0]
        blocked = hold.backend.is_blocked_by(connection)  # a fallback may have moved it since
        if last and hold.leases and blocked and blocks_other_connections(connection):
            with suppress(LockUnavailable):
                hold.backend.release(hold.claim)

    def _drop(self, *, wait: bool = True) -> None:
        hold, scope = self._hold, self._scope
        if self._inherited:
            return
        scope.leases.pop(self, None)
        if hold.leave(self):
            key = (hold.backend, hold.claim.name)
            if scope.holds.get(key) is hold:
                scope.holds.pop(key, None)
            if wait:
                renewer().release(hold)
            else:
                renewer().release_later(hold)
        self._released = True

    def _drop_if_orphaned(self, *, wait: bool = False) -> None:
        """Let go if the `with` block, transaction or test that kept it is over without saying so.

        A signal can strike on entry to `__exit__`, before any `try` in it, or during a COMMIT.
        """
        block, test = self._block, self._test
        if (
            (block and block() is None)
            or (self._pending and transactions.have_ended(self._pending))
            or (test and not testcases.is_running(test))
        ):
            self._drop(wait=wait)

    @property
    def _inherited(self) -> bool:
        return not self._hold.process.is_current

    def _error(self) -> LockLost:
        cause = "it belongs to the parent process" if self._inherited else "it was released"
        name = self._hold.claim.name
        return LockLost(f"The lease on {name!r} is lost: {self._hold.cause or cause}.")

    def _announce_loss(self, *, outermost: bool) -> None:
        if not self._released:
            self._run_callbacks()
        if outermost:
            # A blocked log handler must not use up the threads that tell the other holders.
            (BackgroundLogger() if in_background.get() else logger).warning("%s", self._error())
            lease_lost.send_robust(Lease, lease=self)

    def _run_callbacks(self) -> None:
        with suppress(IndexError):  # popping gives each callback to one thread only
            while True:
                callback = self._callbacks.pop(0)
                try:
                    callback(self)
                except Exception:
                    logger.exception("A callback for the loss of %r failed.", self)
