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
class Survey:
    """One alias of DISTLOCK, as it is right now."""

    alias: str
    backend: str = ""
    error: str = ""  # why its locks cannot be read
    fallback: str | None = None
    epoch: int = 0
    switching: bool = False  # in the pause, when holders that have not moved are not listed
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


def survey(name: str | None = None, aliases: Iterable[str] | None = None) -> list[Survey]:
    """All locks, or those of one name. Aliases are asked at once, so timeouts do not add up."""
    with ThreadPoolExecutor(len(conf.aliases()), "distlock-survey") as threads:
        asked = conf.aliases() if aliases is None else aliases
        return list(threads.map(partial(_survey, name), asked))


def _survey(name: str | None, alias: str) -> Survey:
    found = Survey(alias)
    try:
        backend = get_backend(alias)
        found.backend = backend.config.backend.rpartition(".")[2].removesuffix("Backend")
        found.fallback = backend.config.fallback
        if isinstance(backend, FallbackBackend):
            found.epoch, found.switching = backend.mode()
        found.locks = sorted(backend.inspect(name), key=lambda lock: lock.name)
        if isinstance(backend, FallbackBackend) and backend.mode()[0] != found.epoch:
            found.switching = True
    except (LockUnavailable, conf.SettingError) as error:
        found.error = str(error)
    return found


def problem_of(found: Survey) -> str:
    """What `status` has to say against an alias, or ""."""
    if found.error and not found.fallen_back:
        return found.error
    backend, details = get_backend(found.alias), ""
    with suppress(LockUnavailable):  # `status` reports a ledger that is down by itself
        if not isinstance(backend, FallbackBackend):
            return left_behind(backend)
        if found.fallen_back:
            details = backend.why_on_the_table()
    if found.healthy:
        return ""
    return " ".join(
        filter(None, (f"The alias {found.alias!r} is {found.mode}.", found.error, details))
    )


def show_crashes(runs: Iterable[Run]) -> list[Run]:
    """Show a `running` run whose claim is gone as crashed, and return those. Nothing is stored."""
    running = [r for r in runs if r.status == Run.Status.RUNNING and r.backend in conf.aliases()]
    if not running:
        return []
    only_name = running[0].key if len({run.key for run in running}) == 1 else None
    claims = {
        found.alias: {lock.claim_id for lock in found.locks}
        for found in survey(only_name, {run.backend for run in running})
        if not (found.error or found.switching)
    }
    gone = {r.pk: r for r in running if r.backend in claims and r.claim not in claims[r.backend]}
    # A run records its end before it releases, so those that have just ended drop out here.
    rows = Run.objects.using(conf.ledger_database()).filter(pk__in=gone, status=Run.Status.RUNNING)
    crashed = [gone[pk] for pk in rows.values_list("pk", flat=True)]
    for run in crashed:
        run.status, run.reason = Run.Status.CRASHED, "Its claim is gone, and it recorded no end."
    return crashed
