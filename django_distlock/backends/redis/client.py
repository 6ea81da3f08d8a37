"""Connections of our own, configured as django-redis would, but without its shared pools."""

from collections.abc import Generator, Sequence
from hashlib import sha1
from importlib.resources import files
from typing import Any

from django.core.exceptions import ImproperlyConfigured

from django_distlock import conf
from django_distlock.backends.redis.options import Server, check_url, connection_pool
from django_distlock.errors import LockUnavailable, Refused
from django_distlock.utils.pool import Pool
from django_distlock.utils.text import describe

with conf.needs_extra("redis"):
    from redis import exceptions
    from redis.backoff import NoBackoff
    from redis.retry import Retry

_POOL_SIZE = 8
_BAD_OPTION = (ValueError, TypeError, ImportError, ImproperlyConfigured, exceptions.RedisError)
_LUA = files(__package__) / "lua"


class Script:
    def __init__(self, name: str, *, one_line: bool = False) -> None:
        self.one_line = one_line  # whether it returns only integers and status replies
        self.source = (_LUA / "common.lua").read_bytes() + (_LUA / f"{name}.lua").read_bytes()
        self.sha = sha1(self.source, usedforsecurity=False).hexdigest().encode()


class _Link:
    """One connection. Going around redis-py's `Redis` client nearly doubles the speed."""

    def __init__(self, pool: Any) -> None:
        self._connection = pool.connection_class(**pool.connection_kwargs)
        self.retry, self._connection.retry = self._connection.retry, Retry(NoBackoff(), 0)
        self._timeouts = (self._connection.socket_timeout, self._connection.socket_connect_timeout)
        self.connected = False

    def send(
        self, command: Sequence[bytes], timeout: float | None = None, one_line: bool = False
    ) -> Any:
        connection = self._connection
        if not (self.connected and connection._sock):
            limits = self._timeouts if timeout is None else (timeout, timeout)
            connection.socket_timeout, connection.socket_connect_timeout = limits
            connection.connect()
            connection._sock.settimeout(self._timeouts[0])
            self.connected = True
        parts = [b"$%d\r\n%b\r\n" % (len(part), part) for part in command]
        request = b"*%d\r\n%b" % (len(parts), b"".join(parts))
        if one_line and (reply := self._ask_for_line(request)) is not None:
            return reply
        connection.send_packed_command([request], False)
        if timeout is not None and not connection.can_read(timeout):
            raise exceptions.TimeoutError(f"No answer in {round(timeout, 2):g} s.")
        return connection.read_response(disable_decoding=True)

    def _ask_for_line(self, request: bytes) -> int | bytes | None:
        """redis-py's parser takes a tenth of an acquire. None means: ask again through it."""
        link, line = self._connection._sock, b""
        try:
            link.sendall(request)
            while not line.endswith(b"\r\n") and (more := link.recv(8192)):
                line += more
        except TimeoutError:
            raise exceptions.TimeoutError("No answer in time.") from None
        except OSError as error:
            raise exceptions.ConnectionError(str(error)) from None
        if not line.endswith(b"\r\n"):
            raise exceptions.ConnectionError("The server closed the connection.")
        if line[0] in b":+" and line.count(b"\n") == 1:
            return int(line[1:]) if line.startswith(b":") else line[1:-2]
        if not line.startswith(b"-") or line.count(b"\n") > 1:
            self._connection.disconnect()  # more may be on its way
        return None

    def disconnect(self) -> None:
        self.connected = False
        self._connection.disconnect()


class Client:
    def __init__(self, config: conf.AliasConfig, server: Server, timeout: float) -> None:
        self._config = config
        check_url(config, server.url)
        try:
            self._template = template = connection_pool(server, timeout)
            _Link(template)  # opens nothing, but rejects unknown arguments
        except conf.SettingError:
            raise
        except _BAD_OPTION as error:
            problem = f"{config} cannot use Redis: {describe(error)}"
            hint = "Correct the URL's query or the cache's OPTIONS."
            raise conf.SettingError("E006", problem, hint) from None
        self._timeout: float = template.connection_kwargs["socket_timeout"]
        size = (server.options.get("CONNECTION_POOL_KWARGS") or {}).get("max_connections")
        # Two more count towards that limit: one for a late renewal and one for wake-ups.
        size = max(int(size) - 2, 1) if size else _POOL_SIZE
        self._pool = Pool(
            lambda: _Link(template),
            _Link.disconnect,
            min(size, 64),
            is_open=lambda link: link.connected,
            server=f"Redis of {config}",
        )

    def run(
        self,
        script: Script,
        keys: Sequence[bytes],
        args: Sequence[bytes],
        urgent_timeout: float | None = None,
    ) -> Any:
        command = (b"EVALSHA", script.sha, b"%d" % len(keys), *keys, *args)
        if urgent_timeout is None:
            return self._pool.use(self._send, command, script, None, wait=self._timeout)
        return self._pool.use_urgently(self._send, command, script, timeout=urgent_timeout)

    def command(self, *command: bytes) -> Any:
        return self._pool.use(self._send, command, None, None, wait=self._timeout)

    def pop_forever(self, key: bytes) -> Generator[list[str], None, None]:
        link = _Link(self._template)
        try:
            # The first batch wakes every waiter, so it must not wait for the first release.
            first = link.send((b"LPOP", key))
            yield [first.decode()] if first else []
            while True:
                reply = link.send((b"BLPOP", key, b"1"), 1 + self._timeout)
                yield [reply[1].decode()] if reply else []
        finally:
            link.disconnect()

    def close(self) -> None:
        self._pool.close()

    def _send(
        self, link: _Link, command: Sequence[bytes], script: Script | None, timeout: float | None
    ) -> Any:
        def send() -> Any:
            try:
                return link.send(command, timeout, bool(script and script.one_line))
            except exceptions.NoScriptError:
                assert script
                return link.send((b"EVAL", script.source, *command[2:]), timeout)

        try:
            if link.connected:
                try:
                    return link.retry.call_with_retry(send, lambda _: link.disconnect())
                except (exceptions.ConnectionError, exceptions.ReadOnlyError):
                    link.disconnect()  # it may only have gone stale while idle
            return link.retry.call_with_retry(send, lambda _: link.disconnect())
        except (exceptions.RedisError, OSError) as error:
            answered = isinstance(error, exceptions.ResponseError)
            if not answered:
                link.disconnect()
            refused = answered or isinstance(error, exceptions.AuthenticationError)
            kind = Refused if refused else LockUnavailable
            raise kind(f"Redis of {self._config}: {describe(error)}") from None
