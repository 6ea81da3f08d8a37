"""A claim's places in the two stores. Each epoch has its own, so old claims block nobody."""

import math
from dataclasses import dataclass, field
from threading import Lock
from typing import NamedTuple

from django_distlock.backends.base import Claim

_ID_LENGTH = len(Claim("").id)


class Seat(NamedTuple):
    epoch: int
    claim: Claim


@dataclass(slots=True)
class Seats:
    """The state of a claim on the fallback backend."""

    taken: dict[int, Seat] = field(default_factory=dict)
    held: Seat | None = None
    until: float = math.inf
    span: float = 0  # how long the last grant or renewal was good for
    failing_since: float = math.inf  # when the primary began to fail this claim
    released: bool = False
    moving: Lock = field(default_factory=Lock)


def seat_in(epoch: int, claim: Claim) -> Seat:
    # Epoch 0 changes nothing, so that it also excludes nodes that have no FALLBACK yet.
    suffix = f"{epoch:x}" if epoch else ""
    name = name_in(epoch, claim.name)
    return Seat(epoch, Claim(name, claim.label, claim.lease, claim.wake, claim.id + suffix))


def name_in(epoch: int, name: str) -> str:
    return f"{name}\0{epoch}" if epoch else name  # no user's name has a NUL


def split_id(seat_id: str) -> tuple[str, int]:
    """The claim's own id, and the seat's epoch."""
    return seat_id[:_ID_LENGTH], int(seat_id[_ID_LENGTH:] or "0", 16)
