"""What the backends say: their health, their locks, and which runs have lost their claim."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from django_distlock import conf
from django_distlock.backends import get_backend
from django_distlock.backends.base import LockState
from django_distlock.backends.fallback import FallbackBackend, left_behind
from django_distlock.backends.fallback.switch import is_fallback
from django_distlock.errors import LockUnavailable
from django_distlock.models import Run

NO_LOCK = "\0"  # a name that nobody can hold, to ask for health alone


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
            status.epoch, status.switching = backend.mode()
        status.locks = sorted(backend.inspect(name), key=lambda lock: lock.name)
        if isinstance(backend, FallbackBackend) and backend.mode()[0] != status.epoch:
            status.switching = True
    except (LockUnavailable, conf.SettingError) as error:
        status.error = str(error)
    return status


def problem_of(status: BackendStatus) -> str:
    """The problem that `distlock status` reports for an alias, or "" if it has none."""
    if status.error and not status.fallen_back:
        return status.error
    backend, details = get_backend(status.alias), ""
    with suppress(LockUnavailable):  # `status` reports a ledger that is down by itself
        if not isinstance(backend, FallbackBackend):
            return left_behind(backend)
        if status.fallen_back:
            details = backend.why_on_the_table()
    if status.healthy:
        return ""
    return " ".join(
        filter(None, (f"The alias {status.alias!r} is {status.mode}.", status.error, details))
    )


def show_crashes(runs: Iterable[Run]) -> list[Run]:
    """Mark each `running` run whose claim is gone as `crashed`, and return those runs.

    Only the objects change. Nothing is saved.
    """
    running = [r for r in runs if r.status == Run.Status.RUNNING and r.backend in conf.aliases()]
    if not running:
        return []
    only_name = running[0].key if len({run.key for run in running}) == 1 else None
    claims = {
        status.alias: {lock.claim_id for lock in status.locks}
        for status in backend_statuses(only_name, {run.backend for run in running})
        if not (status.error or status.switching)
    }
    gone = {r.pk: r for r in running if r.backend in claims and r.claim not in claims[r.backend]}
    # A claim is also gone if its run has just ended. A run records its end before it releases its
    # lock, so reading the rows again tells the two apart.
    rows = Run.objects.using(conf.ledger_database()).filter(pk__in=gone, status=Run.Status.RUNNING)
    crashed = [gone[pk] for pk in rows.values_list("pk", flat=True)]
    for run in crashed:
        run.status, run.reason = Run.Status.CRASHED, "Its claim is gone, and it recorded no end."
    return crashed
