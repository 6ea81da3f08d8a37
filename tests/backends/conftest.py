"""Fixtures for the tests of the Redis backend."""

import pytest

from tests.backends.redis_helpers import BACKEND, LOCMEM, url
from tests.support.servers import Redis


@pytest.fixture
def use(settings):
    """Put the locks at a URL or in a cache."""

    def use(where, *, lease=30, default=LOCMEM):
        by_url = isinstance(where, str)
        settings.CACHES = {"default": default} | ({} if by_url else {"locks": where})
        options = {"URL": where} if by_url else {"CACHE": "locks"}
        settings.DISTLOCK = {"default": {"BACKEND": BACKEND, "OPTIONS": options, "LEASE": lease}}

    return use


@pytest.fixture
def server(servers, use):
    """A server for this test alone, so that its keys and counters are the test's."""
    servers.get(Redis)  # skips the test if Redis is not installed
    server = Redis(servers)
    try:
        server.start()
        use(url(server))
        yield server
    finally:
        server.remove()


@pytest.fixture
def admin(server):
    with server.client() as client:
        yield client
