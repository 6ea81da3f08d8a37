"""What is particular to Redis. The conformance suite covers the rest."""

import contextlib
import enum
import runpy
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.core import checks
from django.core.cache import caches

from django_distlock import Lock, LockLost, LockUnavailable
from django_distlock.backends import get_backend
from django_distlock.backends.base import Busy, Grant
from django_distlock.backends.holder import this_process, write_label
from django_distlock.conf import SettingError
from tests.support.locks import state, wait_for_waiters
from tests.support.redis_servers import AclRedis, PasswordRedis, SentinelGroup, TlsRedis
from tests.support.servers import HOST, PASSWORD, USER, Redis
from tests.support.waiting import TIMEOUT, stays_true, wait_until

redis = pytest.importorskip("redis")

BACKEND = "django_distlock.backends.redis.RedisBackend"
LOCMEM = {"BACKEND": "django.core.cache.backends.locmem.LocMemCache"}
UNUSED_URL = "redis://localhost:1/1"  # only for checks that open no connection


def url(server, login="", database=0):
    return f"redis://{login}{HOST}:{server.port}/{database}"


def cache(location, **options):
    return {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": location, "OPTIONS": options}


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


@contextlib.contextmanager
def commands_sent(server):
    """Fills a list with the names of the commands that clients, not scripts, send in the block."""
    names = []
    with server.client() as watcher, server.client() as marker:
        marker.ping()
        with watcher.monitor() as monitor:
            yield names
            marker.echo("end")
            while (seen := monitor.next_command())["command"] != "ECHO end":
                if seen["client_type"] != "lua":
                    names.append(seen["command"].partition(" ")[0])


def token_of_one_turn():
    with Lock("a", wait=0) as lease:
        assert state("a").token == lease.token
    assert state("a") is None
    return lease.token


def claim(**fields):
    return get_backend().claim("a", write_label("a", this_process()), 30, **fields)


def problems(deploy=False):
    found = checks.run_checks(tags=["distlock"], include_deployment_checks=deploy)
    return {message.id.removeprefix("django_distlock."): message for message in found}


def unavailable():
    """All that a traceback would show of the error that an acquire raises."""
    with pytest.raises(LockUnavailable) as caught:
        Lock("a", wait=0).acquire()
    return "".join(traceback.format_exception(caught.value))


def test_an_uncontended_acquire_and_release_take_one_round_trip_each(server):
    token_of_one_turn()  # connects, and loads the scripts
    with commands_sent(server) as acquiring:
        lease = Lock("a").acquire()
    with commands_sent(server) as releasing:
        lease.release()
    assert acquiring == releasing == ["EVALSHA"]


def test_a_held_lock_survives_script_flush(admin):
    backend, held = get_backend(), claim()
    held.poll(queue=False)
    admin.script_flush()
    assert held.id in backend.renew([held], 5)
    assert Lock("a").try_acquire() is None
    held.release()
    assert state("a") is None


def test_tokens_keep_rising_after_a_restart_without_data(server, admin):
    before = token_of_one_turn()
    server.restart()
    assert admin.dbsize() == 0
    assert token_of_one_turn() > before


def test_a_resent_claim_keeps_its_lock_or_its_place(server):
    held, first, second = claim(), claim(), claim()
    held.poll(queue=True)
    assert held.poll(queue=True).token == state("a").token
    places = [waiter.poll(queue=True).ahead for waiter in (first, second) * 2]
    assert (places, state("a").waiters) == ([0, 1, 0, 1], 2)
    for each in (second, first, held):
        each.release()
    assert state("a") is None


def test_a_resent_release_hands_over_only_once(server):
    held, first, second = claim(), claim(), claim()
    for each in (held, first, second):
        each.poll(queue=True)
    held.release()
    held.release()
    assert (state("a").claim_id, state("a").waiters) == (first.id, 1)
    second.release()
    first.release()


def test_a_release_pushes_the_grant_to_the_next_waiter_alone(server, admin):
    token_of_one_turn()  # loads the scripts
    first_woken, second_woken = threading.Event(), threading.Event()
    held = claim()
    first, second = claim(wake=first_woken.set), claim(wake=second_woken.set)
    held.poll(queue=False)
    assert all(isinstance(each.poll(queue=True), Busy) for each in (first, second))
    wait_until(lambda: admin.info("clients")["blocked_clients"])
    first_woken.clear()
    second_woken.clear()

    with commands_sent(server) as sent:
        held.release()
        assert first_woken.wait(TIMEOUT)
        grant = first.poll(queue=True)
    assert isinstance(grant, Grant)
    assert grant.token == state("a").token
    assert [name for name in sent if name != "BLPOP"] == ["EVALSHA"]  # the release
    assert not second_woken.is_set()
    second.release()
    first.release()


@pytest.mark.parametrize(
    ("threads", "pool", "most"), [(1000, {}, 10), (50, {"max_connections": 4}, 4)]
)
def test_waiting_threads_share_a_few_connections(server, admin, use, threads, pool, most):
    def take_a_turn():
        with Lock("a") as lease:
            return lease.token

    use(cache(url(server), CONNECTION_POOL_KWARGS=pool))
    admin.config_resetstat()
    with ThreadPoolExecutor(threads) as executor, Lock("a"):
        admin.client_pause(200)  # so that the threads want connections all at once
        turns = [executor.submit(take_a_turn) for _ in range(threads)]
        wait_for_waiters("a", threads)
    assert len({turn.result() for turn in turns}) == threads
    assert 1 < admin.info("stats")["total_connections_received"] <= most


def test_listing_scans_and_never_sends_keys(server, admin):
    admin.mset({f"unrelated:{number}": "" for number in range(5000)})
    with Lock("a"), Lock("b*"), commands_sent(server) as sent:
        assert sorted(found.name for found in get_backend().inspect()) == ["a", "b*"]
    assert sent.count("SCAN") > 1
    assert "KEYS" not in sent


def test_every_key_expires(admin, monkeypatch):
    backend, held, first, second = get_backend(), claim(), claim(), claim()
    # Waiters that have died leave their wake-ups unread.
    monkeypatch.setattr(backend.listener, "start", lambda: None)
    for each in (held, first, second):
        each.poll(queue=True)
    backend.renew([held], 5)
    held.release()
    backend.revoke("a", first.id)
    backend.evict("never-claimed", held.id)

    keys = list(admin.scan_iter())
    assert {admin.type(key) for key in keys} == {b"hash", b"zset", b"list"}
    assert all(0 < admin.ttl(key) <= 32 for key in keys)


def test_a_holder_whose_key_was_cleared_is_told_and_does_not_recreate_it(server, admin, use):
    use(url(server), lease=2, default=cache(url(server)))
    assert list(problems()) == ["W002"]
    lease = Lock("a").acquire()
    caches["default"].clear()

    wait_until(lambda: lease.lost)
    with pytest.raises(LockLost):
        lease.check()
    lease.release()
    assert admin.dbsize() == 0


def test_a_full_server_refuses_claims_but_keeps_its_holders(admin):
    backend, held = get_backend(), claim()
    held.poll(queue=False)
    admin.config_set("maxmemory", 1)
    with pytest.raises(LockUnavailable, match="maxmemory"):
        get_backend().claim("b", "", 30).poll(queue=False)
    assert held.id in backend.renew([held], 5)
    held.release()
    assert state("a") is None


@pytest.mark.parametrize("protocol", [2, 3])
def test_the_caches_encoding_does_not_touch_locks(server, admin, use, protocol):
    options = {
        "SERIALIZER": "django_redis.serializers.json.JSONSerializer",
        "COMPRESSOR": "django_redis.compressors.zlib.ZlibCompressor",
        "CONNECTION_POOL_KWARGS": {"decode_responses": True, "protocol": protocol},
    }
    with Lock("né") as by_url:
        keys = set(admin.scan_iter())
        use(cache(url(server), **options) | {"KEY_PREFIX": "site", "VERSION": 7})
        assert [(s.name, s.token) for s in get_backend().inspect()] == [("né", by_url.token)]
        assert isinstance(get_backend().claim("né", "", 30).poll(queue=False), Busy)
    with Lock("né", wait=0):
        assert set(admin.scan_iter()) == keys


def test_the_password_comes_from_the_cache(servers, use):
    use(cache(url(servers.get(PasswordRedis)), PASSWORD=PASSWORD))
    assert token_of_one_turn()


def test_an_acl_user_needs_only_its_own_keys_and_no_dangerous_command(servers, use):
    server = servers.get(AclRedis)
    use(cache(url(server, f"{USER}@"), PASSWORD=server.password))
    backend, waiter = get_backend(), claim()
    with Lock("a"):
        waiter.poll(queue=True)
        assert [found.waiters for found in backend.inspect()] == [1]
    wait_until(lambda: waiter.waiter.pushed_token)
    waiter.release()


def test_tls_verifies_the_server(servers, use):
    server = servers.get(TlsRedis)
    location = f"rediss://{HOST}:{server.tls_port}/0"
    use(cache(location, CONNECTION_POOL_KWARGS={"ssl_ca_certs": str(server.authority)}))
    assert token_of_one_turn()
    use(cache(location), lease=1)
    assert "CERTIFICATE_VERIFY_FAILED" in unavailable()


def test_the_timeout_comes_from_the_cache(server, admin, use):
    use(cache(url(server), SOCKET_TIMEOUT=TIMEOUT), lease=5)  # by default it would be 1 s
    admin.client_pause(1500)
    assert state("a") is None


def test_retries_come_from_the_cache(server, admin, use):
    retry = redis.retry.Retry(redis.backoff.NoBackoff(), 300)
    use(cache(url(server), SOCKET_TIMEOUT=0.1, CONNECTION_POOL_KWARGS={"retry": retry}))
    admin.config_resetstat()
    admin.client_pause(700)
    assert token_of_one_turn()
    assert admin.info("stats")["total_connections_received"] > 2


def test_a_lock_outlives_a_sentinel_failover(servers, use):
    with SentinelGroup(servers) as group:
        use(group.cache())
        backend, held = get_backend(), claim()
        before = held.poll(queue=False).token
        backend.renew([held], 5)
        group.fail_over()

        assert held.id in backend.renew([held], 5)
        with ThreadPoolExecutor(1) as executor:
            turn = executor.submit(Lock("a", wait=TIMEOUT).acquire)
            wait_for_waiters("a", 1)
            stays_true(lambda: not turn.done(), 0.1)
            held.release()
        assert turn.result().token > before
        turn.result().release()


def test_a_silent_sentinel_is_unavailable(server, use):
    sentinel = {
        "CONNECTION_FACTORY": "django_redis.pool.SentinelConnectionFactory",
        "SENTINELS": [(HOST, server.port)],
        "SENTINEL_KWARGS": {"password": PASSWORD},
    }
    use(cache("redis://locks/1", SOCKET_TIMEOUT=0.2, **sentinel), lease=1)
    server.freeze()
    shown = unavailable()
    assert "No master found" in shown
    assert PASSWORD not in shown


@pytest.mark.parametrize("in_url", [True, False])
def test_a_wrong_password_is_unavailable_and_not_shown(servers, use, in_url):
    server, wrong = servers.get(PasswordRedis), "not-the-" + "right-one"
    use(url(server, f":{wrong}@") if in_url else cache(url(server), PASSWORD=wrong), lease=1)
    shown = unavailable()
    assert "AuthenticationError" in shown
    assert wrong not in shown


@pytest.mark.parametrize(("fault", "cause"), [("kill", "refused"), ("freeze", "Timeout")])
@pytest.mark.parametrize("connected", [False, True])
def test_a_dead_or_silent_server_is_unavailable(server, admin, use, fault, cause, connected):
    admin.config_set("requirepass", PASSWORD)
    unbounded = {"socket_timeout": None}
    use(cache(url(server, f":{PASSWORD}@"), CONNECTION_POOL_KWARGS=unbounded), lease=2)
    if connected:
        token_of_one_turn()
    getattr(server, fault)()
    shown = unavailable()
    assert cause in shown
    assert PASSWORD not in shown


@pytest.mark.parametrize(
    ("where", "check", "words"),
    [
        ("localhost:1", "E006", "malformed"),
        (f"redis://:{PASSWORD}/x@localhost:1/1", "E006", "percent-encoded"),
        (f"{UNUSED_URL}?colour=red", "E006", "colour"),
        (cache(""), "E006", "malformed"),
        (cache(UNUSED_URL, CONNECTION_POOL_KWARGS={"max_connections": -1}), "E006", "max_conn"),
        (cache(UNUSED_URL, CONNECTION_POOL_KWARGS={"protocol": 9}), "E006", "protocol"),
        (cache(UNUSED_URL, CONNECTION_FACTORY="no.such.Factory"), "E006", "OPTIONS"),
        (cache(UNUSED_URL, SOCKET_TIMEOUT="soon"), "E004", "SOCKET_TIMEOUT"),
        (LOCMEM, "E009", "nor django-redis"),
        ({"BACKEND": "django.core.cache.backends.dummy.DummyCache"}, "E009", "nor django-redis"),
        (cache(UNUSED_URL, CLIENT_CLASS="django_redis.client.ShardClient"), "E009", "sharded"),
    ],
)
def test_a_bad_setting_is_an_error_and_nothing_runs_unprotected(use, where, check, words):
    use(where)
    found = problems()
    assert list(found) == [check]
    assert words in str(found[check])
    assert PASSWORD not in str(found[check])
    with pytest.raises(SettingError):
        Lock("a").acquire()


@pytest.mark.parametrize(
    ("options", "check"),
    [({}, "E006"), ({"URL": UNUSED_URL, "CACHE": "default"}, "E006"), ({"CACHE": "no"}, "E009")],
)
def test_the_options_must_name_one_server(settings, options, check):
    settings.DISTLOCK = {"default": {"BACKEND": BACKEND, "OPTIONS": options}}
    assert list(problems()) == [check]


def test_a_missing_extra_names_the_install_command(use, monkeypatch):
    use(UNUSED_URL)
    for name in list(sys.modules):
        if name.startswith("django_distlock.backends.redis"):
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "django_redis.pool", None)
    assert "pip install 'django-distlock[redis]" in problems()["E008"].hint


@pytest.mark.parametrize(
    ("default", "expected"),
    [
        (LOCMEM, []),
        (cache("redis://localhost:1/2"), []),
        (cache("redis://localhost:2/1"), []),
        (cache("redis://:secret@127.0.0.1:1?db=1"), ["W002"]),
        (cache(["redis://localhost:2/1", UNUSED_URL]), ["W002"]),
        (cache(UNUSED_URL) | {"BACKEND": "django.core.cache.backends.redis.RedisCache"}, ["W002"]),
    ],
)
def test_sharing_a_database_with_a_cache_is_a_warning(use, default, expected):
    use(cache(UNUSED_URL), default=default)
    assert list(problems()) == expected


def test_keeping_locks_in_the_default_cache_is_a_warning(settings):
    settings.CACHES = {"default": cache(UNUSED_URL)}
    settings.DISTLOCK = {"default": {"BACKEND": BACKEND, "OPTIONS": {"CACHE": "default"}}}
    assert list(problems()) == ["W002"]


@pytest.mark.parametrize("protocol", [2, 3])
def test_eviction_is_a_deploy_warning_unless_config_is_forbidden(server, admin, use, protocol):
    use(f"{url(server)}?protocol={protocol}")
    assert not problems(deploy=True)
    admin.config_set("maxmemory-policy", "volatile-lru")
    assert not problems()
    assert "volatile-lru" in problems(deploy=True)["W003"].msg
    admin.execute_command("ACL", "SETUSER", "default", "-config")
    assert not problems(deploy=True)


def test_locks_work_without_hiredis(server, monkeypatch):
    monkeypatch.setattr("django_distlock.backends.redis.client._pack", None)
    with Lock("a") as lease:
        assert state("a").token == lease.token
    assert not get_backend().inspect()


def test_a_server_whose_long_has_32_bits_still_excludes(server, monkeypatch):
    from django_distlock.backends.redis import _CLAIM, _RELEASE, _RENEW

    # On Windows and on 32-bit machines, Lua's %d overflows like this.
    narrow = b"""
        local wide = string.format
        local string = {match = string.match, gsub = string.gsub, format = function(pattern, ...)
          local values, i = {...}, 0
          for kind in string.gmatch(pattern, '%%(.)') do
            i = i + 1
            if kind == 'd' and values[i] >= 2^31 then values[i] = -2^31 end
          end
          return wide(pattern, unpack(values))
        end}
    """
    for script in (_CLAIM, _RELEASE, _RENEW):
        monkeypatch.setattr(script, "source", narrow + script.source)
        monkeypatch.setattr(script, "sha", b"0" * 40)

    backend, held, waiter = get_backend(), claim(), claim()
    token = held.poll(queue=False).token
    assert isinstance(waiter.poll(queue=True), Busy)
    assert held.id in backend.renew([held], 5)
    held.release()
    assert (state("a").claim_id, state("a").token > token) == (waiter.id, True)
    waiter.release()


def test_a_str_enum_names_the_same_lock_as_its_value(server):
    names = enum.Enum("Names", {"A": "a"}, type=str)
    with Lock(names.A) as lease:
        assert state("a").token == lease.token


def test_a_hiredis_that_is_too_old_to_pack_is_not_asked_to(monkeypatch):
    from django_distlock.backends.redis import client

    monkeypatch.delattr(pytest.importorskip("hiredis"), "pack_command")
    assert runpy.run_path(client.__file__, run_name=client.__package__ + ".copy")["_pack"] is None
