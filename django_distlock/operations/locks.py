"""What the backends say: their health and their locks."""

from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from django_distlock import conf
from django_distlock.backends import get_backend
from django_distlock.backends.base import NAMED_WAITERS, LockState
from django_distlock.backends.fallback import FallbackBackend, left_behind
from django_distlock.backends.fallback.switch import is_fallback
from django_distlock.errors import LockUnavailable
from django_distlock.locks.semaphore import permit_of, queue_of
from django_distlock.models import Run
from django_distlock.runs import deaths, record

NO_LOCK = "\0"  # a name that nobody can hold, to ask for health alone
HEALTH_LOCK = "distlock:health:"  # how the names of the locks that `health` takes begin


@dataclass
class BackendStatus:
    """The health and the locks of one alias of DISTLOCK, right now."""

    alias: str
    backend: str = ""
    error: str = ""  # why its locks cannot be read
    fallback: str | None = None
    epoch: int = 0
    switching: bool = False  # if so, `locks` lacks those that have yet to move to the new store
    locks: list[LockState] = field(default_factory=list)
    knows_mode: bool = True  # False if the ledger, which holds the epoch, did not answer

    @property
    def knows_locks(self) -> bool:
        return not (self.error or self.switching)

    @property
    def fallen_back(self) -> bool:
        return is_fallback(self.epoch)

    @property
    def healthy(self) -> bool:
        return not (self.error or self.fallen_back)

    @property
    def mode(self) -> str:
        if self.fallback is None:
            return "no fallback"
        if not self.knows_mode:
            return "unknown"
        store = f"fallback {self.fallback!r}" if self.fallen_back else "primary"
        return f"{'switching to' if self.switching else 'on'} its {store}"


def backend_statuses(
    name: str | None = None, aliases: Iterable[str] | None = None
) -> list[BackendStatus]:
    """Ask each alias for its locks, or only for the lock `name`.

    The aliases are asked in parallel, so that their timeouts do not add up. A failure is not
    raised, but put in that alias's `error`.
    """
    with ThreadPoolExecutor(len(conf.aliases()), "distlock-status") as threads:
        asked = conf.aliases() if aliases is None else aliases
        return list(threads.map(partial(backend_status, name), asked))


def backend_status(name: str | None, alias: str) -> BackendStatus:
    """Like `backend_statuses`, for one alias and on this thread."""
    status = BackendStatus(alias)
    try:
        backend = get_backend(alias)
        status.backend = backend.config.backend.rpartition(".")[2].removesuffix("Backend")
        status.fallback = backend.config.fallback
        if isinstance(backend, FallbackBackend):
            status.knows_mode = False
            status.epoch, status.switching = backend.mode()
            status.knows_mode = True
        held = (lock for lock in backend.inspect(name) if not lock.name.startswith(HEALTH_LOCK))
        status.locks = _count_waiters_once(sorted(held, key=lambda lock: lock.name))
        if isinstance(backend, FallbackBackend) and backend.mode()[0] != status.epoch:
            status.switching = True
    except (LockUnavailable, conf.SettingError) as error:
        status.error = str(error)
    return status


def _count_waiters_once(locks: list[LockState]) -> list[LockState]:
    """Show a semaphore's waiters on its first permit, and leave out the lock of its queue.

    That lock's holder is the first waiter, and also waits on every permit.
    """
    by_name = {lock.name: lock for lock in locks}
    for lock in locks:
        if permit := permit_of(lock.name):
            by_name[lock.name] = lock._replace(waiters=0, first_waiters=())
            if queue := by_name.pop(queue_of(permit.semaphore), None):
                first = (queue.holder, *queue.first_waiters)[:NAMED_WAITERS]
                by_name[lock.name] = lock._replace(waiters=1 + queue.waiters, first_waiters=first)
    return list(by_name.values())


def runs_holding(alias: str, locks: Iterable[LockState]) -> dict[str, list[Run]]:
    """The runs that hold each of these locks, by its claim's id. Raises LockUnavailable.

    A lock has several if one job calls another under it. The outermost is first.
    """
    by_name = {lock.name: lock for lock in locks}
    found: dict[str, list[Run]] = defaultdict(list)
    for run in record.unfinished() if by_name else ():
        names = run._lock_names if run.backend == alias and deaths.is_ours(run) else []
        for lock in filter(None, map(by_name.get, names)):
            # A run stores only its first lock's claim.
            is_its = lock.name != names[0] or lock.claim_id == run.claim
            if is_its and (run.node, run.pid) == (lock.holder.node, lock.holder.pid):
                found[lock.claim_id].append(run)
    for runs in found.values():  # one that has lost this lock may go on beside the next holder
        runs.sort(key=lambda run: run.status == Run.Status.LOST)
    return dict(found)


def problem_of(status: BackendStatus, *, has_ledger: bool = True) -> str:
    """The problem that `distlock status` reports for an alias, or "" if it has none."""
    if status.error and not status.fallen_back:
        return status.error
    backend, details = get_backend(status.alias), ""
    with suppress(LockUnavailable):  # `status` reports a ledger that is down by itself
        if not isinstance(backend, FallbackBackend):
            return left_behind(backend) if has_ledger else ""
        if status.fallen_back and has_ledger:
            details = backend.why_on_the_table()
    if status.healthy:
        return ""
    return " ".join(
        filter(None, (f"The alias {status.alias!r} is {status.mode}.", status.error, details))
    )


def warning_of(status: BackendStatus) -> str:
    """The warning that `distlock status` gives for an alias that works, or "" if it has none."""
    try:
        return get_backend(status.alias).warning()
    except LockUnavailable as error:  # it has failed since it was asked for its locks
        return str(error)
