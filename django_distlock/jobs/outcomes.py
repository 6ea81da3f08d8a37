"""The ways in which a call ends without running its job. Each message says why."""

from typing import NamedTuple


class Skipped(NamedTuple):
    """What the pipeline returns for a Skip."""

    reason: str


class Skip(Exception):
    """This call is not to run."""


class Duplicate(Exception):
    """Another copy of this message has its result. This one must leave no trace in Celery."""


class PutOff(Exception):
    """The message must be sent again."""

    def __init__(self, reason: str, *, unused_claim: str = "", behind_itself: bool = False) -> None:
        super().__init__(reason)
        self.unused_claim = unused_claim  # set if the ledger may show a start under this claim
        self.behind_itself = behind_itself  # it waits for its own task id, and may be a copy


class WrongNode(PutOff):
    """The message must be sent again soon, in the hope that another node takes it."""
