"""What the backends say: their health, their locks, and which runs have lost their claim."""

from collections.abc import Collection, Iterable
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
from django_distlock.jobs import crashes
from django_distlock.jobs.registry import declared_jobs
from django_distlock.jobs.spec import JobSpec
from django_distlock.locks.lease import LONGEST_RENEWAL_INTERVAL
from django_distlock.locks.semaphore import permit_of, queue_of
from django_distlock.models import Run
from django_distlock.operations.reading import read

NO_LOCK = "\0"  # a name that nobody can hold, to ask for health alone
HEALTH_LOCK = "distlock:health:"  # how the names of the locks that `health` takes begin
UNKNOWN = "unknown"  # shown as a run's status, and never stored
_PRESUMED = (
    "Its claim is gone, and it recorded no end. If it is alive, it turns to lost within seconds."
)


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
            return UNKNOWN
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


def show_crashes(runs: Iterable[Run], down: Collection[str] = ()) -> list[Run]:
    """Correct the status of each `running` run by what its backend says. Nothing is saved.

    It becomes UNKNOWN if the backend cannot say, `lost` if its lock was released by force, and
    `crashed` if its claim is gone. Return the last kind, for which see `is_presumed_crash`.

    Args:
        down: Aliases that have just failed to answer, and are not asked again.
    """
    running = [run for run in runs if run.status == Run.Status.RUNNING]
    if not running:
        return []
    names = {name for run in running for name in crashes.lock_names(run)}
    only_name = names.pop() if len(names) == 1 else None
    asked = {run.backend for run in running if run.backend in conf.aliases()} - set(down)
    claims = {
        status.alias: {lock.claim_id: lock for lock in status.locks}
        for status in backend_statuses(only_name, asked)
        if status.knows_locks
    }
    lock_of = {run.pk: claims.get(run.backend, {}).get(run.claim) for run in running}
    doubted = [run for run in running if not (lock := lock_of[run.pk]) or lock.revoked]
    if not doubted:
        return []
    # A claim is also gone if its run has just ended. A run records its end before it releases its
    # lock, so reading the rows again tells the two apart.
    unended = Run.objects.filter(running_under__gte="", status=Run.Status.RUNNING)
    still_running = set(read(unended.values_list("pk", flat=True)))
    doubted = [run for run in doubted if run.pk in still_running]
    released = crashes.forced_releases(doubted)
    for run in doubted:
        if run.pk in released:
            run.status, run.reason = Run.Status.LOST, released[run.pk]
        elif run.backend not in claims:
            run.status = UNKNOWN
            run.reason = f"The alias {run.backend!r} cannot say whether it still holds its lock."
        elif not lock_of[run.pk]:
            run.status, run.reason = Run.Status.CRASHED, _PRESUMED
    return [run for run in doubted if is_presumed_crash(run)]


def is_presumed_crash(run: Run) -> bool:
    """Whether only a missing claim says that it crashed, as after a flush of Redis it would."""
    return run.status == Run.Status.CRASHED and run.finished_at is None


def status_text(run: Run) -> str:
    """A run's status for people to read, after `show_crashes`."""
    return "presumed crashed" if is_presumed_crash(run) else str(run.status)


def renewal_interval(run: Run, spec: JobSpec | None = None) -> float:
    """The longest that the run's process, if it is alive, takes to notice a lost claim."""
    if spec and spec.lock_options.lease:
        return min(spec.lock_options.lease / 3, LONGEST_RENEWAL_INTERVAL)
    job = declared_jobs().get(run.job)
    lease = max(conf.alias_config(run.backend).lease, (job and job.spec.lock_options.lease) or 0)
    return min(lease / 3, LONGEST_RENEWAL_INTERVAL)
