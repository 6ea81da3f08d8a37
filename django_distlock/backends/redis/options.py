"""Where a Redis backend's server is and how to connect to it, in django-redis's terms."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import parse_qs, urlsplit

from django.conf import settings
from django.utils.module_loading import import_string

from django_distlock import conf

with conf.needs_extra("redis"):
    from django_redis.cache import RedisCache
    from django_redis.client import ShardClient
    from django_redis.pool import get_connection_factory
    from redis.backoff import NoBackoff
    from redis.connection import parse_url
    from redis.retry import Retry


class Server(NamedTuple):
    url: str
    options: dict[str, Any]  # a django-redis cache's OPTIONS
    cache: str | None


def server_settings(config: conf.AliasConfig, options: dict[str, Any]) -> Server:
    where = f"{config}['OPTIONS']"
    if len(options) != 1:
        hint = "CACHE is a django-redis alias of CACHES; URL is like 'redis://host:6379/1'."
        raise conf.SettingError("E006", f"{where} needs either CACHE or URL.", hint)
    if "URL" in options:
        return Server(conf.text(options["URL"], f"{where}['URL']", longest=2000), {}, None)
    alias = conf.alias_in(settings.CACHES, "CACHES", options["CACHE"], f"{where}['CACHE']", "E009")
    cache: dict[str, Any] = settings.CACHES[alias]
    cache_options = cache.get("OPTIONS", {})
    if not _is_a(cache.get("BACKEND"), RedisCache):
        hint = "Set its BACKEND to 'django_redis.cache.RedisCache', or use the URL option."
        raise conf.SettingError("E009", f"The cache {alias!r} is not django-redis.", hint)
    if _is_a(cache_options.get("CLIENT_CLASS"), ShardClient):
        hint = "Locks need one primary server: give them a cache of their own."
        raise conf.SettingError("E009", f"The cache {alias!r} is sharded.", hint)
    return Server(_locations(cache)[0], cache_options, alias)


def check_url(config: conf.AliasConfig, url: str) -> None:
    try:
        parse_url(url)  # type: ignore[no-untyped-call]
    except ValueError:
        # The error may quote part of the password as the port.
        problem = f"{config} cannot use Redis: its URL is malformed."
        hint = "Write 'redis://:password@host:6379/1', with the password percent-encoded."
        raise conf.SettingError("E006", problem, hint) from None


def connection_pool(server: Server, timeout: float) -> Any:
    """Used only for its connection class and arguments."""
    options = dict(server.options)
    timeouts = {
        name.lower(): conf.duration(options.pop(name, None) or timeout, name, 0.001)
        for name in ("SOCKET_TIMEOUT", "SOCKET_CONNECT_TIMEOUT")
    }
    for name, defaults in (
        ("CONNECTION_POOL_KWARGS", {"protocol": 2}),
        ("SENTINEL_KWARGS", {"retry": Retry(NoBackoff(), 0)}),
    ):
        arguments = {**defaults, **(options.get(name) or {})}
        # A timeout of None would wait for ever on a silent server.
        options[name] = arguments | {key: arguments.get(key) or timeouts[key] for key in timeouts}
    if not server.cache:
        # A project's default factory may be for Sentinel, which a bare URL is not.
        options["CONNECTION_FACTORY"] = "django_redis.pool.ConnectionFactory"
    factory = get_connection_factory(options=options)  # not its first argument in django-redis 6
    return factory.get_connection_pool(factory.make_connection_params(server.url))


def caches_that_share(server: Server) -> Iterator[str]:
    """The caches in use whose `clear()` would flush the locks' database."""
    for alias, cache in settings.CACHES.items():
        # The locks' own alias is safe if nothing else uses it, which "default" cannot promise.
        if (alias != server.cache or alias == "default") and "redis" in str(cache).lower():
            with suppress(ValueError):
                if _database(server.url) in map(_database, _locations(cache)):
                    yield alias


def _is_a(path: object, base: type) -> bool:
    try:
        return issubclass(import_string(str(path)), base)
    except (ImportError, TypeError):
        return False


def _locations(cache: dict[str, Any]) -> list[str]:
    """The primary, then its replicas; or the shards."""
    location = cache.get("LOCATION") or ""
    urls = location.split(",") if isinstance(location, str) else location
    return [str(url).strip() for url in urls]


def address(url: str) -> tuple[object, ...]:
    """Equal for two URLs that plainly name one server."""
    parts = urlsplit(url)
    if parts.scheme == "unix":
        return (parts.path,)
    host = "localhost" if parts.hostname in (None, "127.0.0.1", "::1") else parts.hostname
    return host, parts.port or 6379


def _database(url: str) -> tuple[object, ...]:
    parts = urlsplit(url)
    in_path = "" if parts.scheme == "unix" else parts.path.strip("/")
    return *address(url), int(parse_qs(parts.query).get("db", [""])[0] or in_path or 0)
