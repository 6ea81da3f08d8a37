"""Safeguards to switch off in the nodes, to show that the checker can fail."""

import math

from django_distlock.backends import get_backend
from django_distlock.backends.fallback.switch import Switch
from django_distlock.locks.renewer import renewer


def no_renewal():
    def never(backend, locks):
        for held in locks:
            held.renew_at = math.inf

    renewer()._renew = never


def no_owner_check():
    claim_class = get_backend().claim_class
    release = claim_class.release

    def release_whoever_holds_it(claim):
        for lock in claim.backend.inspect(claim.name):
            claim.backend.evict(claim.name, lock.claim_id)
        release(claim)

    claim_class.release = release_whoever_holds_it


def no_pause():
    Switch.pause_left = lambda self, row: 0


SABOTAGE = {"renewal": no_renewal, "owner-check": no_owner_check, "pause": no_pause}
