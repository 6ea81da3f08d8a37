"""What can be wrong with a job, as data. wording.py has the words."""

from enum import Enum, auto
from typing import Any


class Trouble(Enum):
    """Each comment names the facts that come with it."""

    # Problems, which make `status` exit with 1
    SHARED = auto()
    OVERDUE = auto()  # since
    MISSED_IN_A_PAUSE = auto()  # since
    UNFIRED = auto()  # number, example, why
    NO_SCHEDULER = auto()  # need: "schedule", "recover", "call" or ""
    NO_SCHEDULER_THERE = auto()  # nodes
    CANNOT_LOAD = auto()  # node, why
    # Warnings
    FAILED = auto()  # number, runs
    LOCK_LOST = auto()  # run
    SILENT = auto()  # run
    SLOW = auto()  # elapsed, typical
    DROPPED = auto()  # run
    WAITING = auto()  # number, elapsed
    UNKNOWN_NODE = auto()  # pattern, known


class Finding:
    def __init__(self, trouble: Trouble, **facts: Any) -> None:
        self.trouble, self.facts = trouble, facts

    def __repr__(self) -> str:
        return f"Finding({self.trouble}, {self.facts})"

    @property
    def is_problem(self) -> bool:
        return self.trouble.value < Trouble.FAILED.value


OBSTACLES = (Trouble.NO_SCHEDULER, Trouble.NO_SCHEDULER_THERE, Trouble.CANNOT_LOAD)
