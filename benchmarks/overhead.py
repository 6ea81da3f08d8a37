"""What @single_instance adds to a call."""

import itertools
import time
from contextlib import closing
from functools import partial

from django.conf import settings
from django.db import connection

from django_distlock import single_instance
from tests.support.nodes import Node
from tests.support.relay import Relay

from .rig import show, spread

KINDS = {
    "plain": {},
    "once_per": {"once_per": "36500d", "key": lambda: next(_keys), "on_busy": "skip"},
    "atomic": {"atomic": True},
    "audit=False": {"audit": False},
    "skipped": {"once_per": "36500d"},
}
_keys = map(str, itertools.count(time.time_ns()))  # a new key each time, so that no call skips


def call_job(kind, seconds=0, times=1):
    """Milliseconds for each call."""
    job = single_instance(name=kind, **KINDS[kind])(lambda: None)
    count, started = 0, time.monotonic()
    while (elapsed := time.monotonic() - started) < seconds or count < times:
        job()
        count += 1
    return elapsed / count * 1000


def round_trips(kind):
    """To the database, counted by a relay."""
    database = connection.settings_dict
    with closing(Relay(database["PORT"])) as relay:
        databases = {"default": database | {"PORT": relay.port}}
        node = Node("counted", {"DATABASES": databases, "DISTLOCK": settings.DISTLOCK}, machine="")
        node.call(call_job, kind, times=2)
        relay.requests = 0
        node.call(call_job, kind, times=20)
        node.kill()
        return round(relay.requests / 20)


def jobs(rig):
    print("\n@single_instance on an empty function: ms a call, and round trips to PostgreSQL")
    for store in rig.stores("postgres", "redis"):
        with rig.nodes(store, 1) as (node,):
            times = rig.alternate(
                {kind: partial(node.call, call_job, kind, rig.seconds / 2) for kind in KINDS}
            )
            for kind in KINDS:
                show(f"{store}, {kind}", spread(times[kind], 2), round_trips(kind))
