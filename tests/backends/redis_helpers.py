"""What the tests of the Redis backend share. Their fixtures are in conftest.py."""

import traceback

import pytest
from django.core import checks

from django_distlock import Lock, LockUnavailable
from django_distlock.backends import get_backend
from django_distlock.backends.holder import this_process, write_label
from tests.support.locks import state
from tests.support.servers import HOST

BACKEND = "django_distlock.backends.redis.RedisBackend"
LOCMEM = {"BACKEND": "django.core.cache.backends.locmem.LocMemCache"}
UNUSED_URL = "redis://localhost:1/1"  # only for checks that open no connection


def url(server, login="", database=0):
    return f"redis://{login}{HOST}:{server.port}/{database}"


def cache(location, **options):
    return {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": location, "OPTIONS": options}


def djangos_cache(location, **options):
    return cache(location, **options) | {"BACKEND": "django.core.cache.backends.redis.RedisCache"}


def token_of_one_turn():
    with Lock("a", wait=0) as lease:
        assert state("a").token == lease.token
    assert state("a") is None
    return lease.token


def claim(**fields):
    return get_backend().claim("a", write_label("a", this_process()), 30, **fields)


def problems(deploy=False):
    found = checks.run_checks(tags=["distlock"], include_deployment_checks=deploy)
    found = [each for each in found if each.id != "django_distlock.W014"]  # our fsync is off
    return {message.id.removeprefix("django_distlock."): message for message in found}


def unavailable():
    """All that a traceback would show of the error that an acquire raises."""
    with pytest.raises(LockUnavailable) as caught:
        Lock("a", wait=0).acquire()
    return "".join(traceback.format_exception(caught.value))
