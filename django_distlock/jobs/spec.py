"""What a job is, and what sets one off."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime

from django_distlock.jobs.nodes import node_patterns
from django_distlock.jobs.ticks import Cron, Every, parse_once_per
from django_distlock.locks.terms import LockOptions
from django_distlock.utils.durations import Duration, optional_seconds
from django_distlock.utils.text import checked_name, suggestion

_ON_BUSY = ("skip", "raise", "requeue", "coalesce")


@dataclass(frozen=True)
class JobSpec:
    name: str
    terms: LockOptions
    on_busy: str
    once_per: Every | Cron | None
    min_interval: float | None
    atomic: bool
    audit: bool
    nodes: tuple[str, ...]

    @classmethod
    def parse(
        cls,
        name: str,
        terms: LockOptions,
        *,
        on_busy: str = "skip",
        once_per: Duration | None = None,
        min_interval: Duration | None = None,
        atomic: bool = False,
        audit: bool = True,
        nodes: Iterable[str] | None = None,
    ) -> "JobSpec":
        policy = str(on_busy).strip().lower()
        if policy not in _ON_BUSY:
            raise ValueError(f"on_busy cannot be {on_busy!r}. {suggestion(on_busy, _ON_BUSY)}")
        for flag, value in (("atomic", atomic), ("audit", audit)):
            if value not in (True, False):
                raise TypeError(f"{flag} must be True or False, not {value!r}.")
        spec = cls(
            checked_name(name, "A job's name", 255),
            terms,
            policy,
            None if once_per is None else parse_once_per(once_per),
            optional_seconds(min_interval, "min_interval"),
            atomic,
            audit,
            () if nodes is None else node_patterns(nodes),
        )
        if nodes is not None and not spec.nodes:
            raise ValueError("nodes is empty. Name a node, or pass None to run on any.")
        if spec.needs_ledger and not audit:
            raise ValueError("once_per and min_interval need the ledger: leave out audit=False.")
        return spec

    @property
    def needs_ledger(self) -> bool:
        return bool(self.once_per or self.min_interval)


@dataclass(frozen=True)
class Delivery:
    """What a worker knows about the message that it is running."""

    replacements: int  # `replace()` keeps the task id, but starts the retries again
    acks_late: bool
    requeues: int
    detours: int  # how often a node that may not run it has sent it on
    unused_claims: tuple[str, ...]  # of earlier deliveries that were put off before their body
    status_of: Callable[[BaseException], str | None]


@dataclass(frozen=True)
class Trigger:
    fired_at: datetime  # on the sender's clock
    task_id: str = ""
    retries: int = 0
    delivery: Delivery | None = None  # only for a task's own body, in a worker
