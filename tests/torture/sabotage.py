"""Safeguards to switch off in the nodes, to show that the checker can fail."""

import math

from django_distlock.backends import get_backend
from django_distlock.backends.base import Claim
from django_distlock.backends.fallback.switch import Switch
from django_distlock.locks.renewer import renewer


def no_renewal():
    def never(backend, holds):
        for hold in holds:
            hold.due = math.inf

    renewer()._renew = never


def no_owner_check():
    backend = get_backend()
    release = backend.release

    def release_whoever_holds_it(claim):
        for lock in backend.inspect(claim.name):
            release(Claim(claim.name, id=lock.claim_id))
        release(claim)

    backend.release = release_whoever_holds_it


def no_pause():
    Switch.pause_left = lambda self, row: 0


SABOTAGE = {"renewal": no_renewal, "owner-check": no_owner_check, "pause": no_pause}
