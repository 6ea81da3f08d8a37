"""A scheduler's connection to the broker. Celery's own waits for ever on a silent link."""

import logging
from contextlib import suppress
from typing import Any

from celery.beat import SchedulingError

from django_distlock.errors import CannotSend
from django_distlock.utils.clock import monotonic
from django_distlock.utils.text import describe

logger = logging.getLogger("django_distlock")

_TIMEOUT = 5.0  # seconds
_IDLE = 10.0  # seconds without a tick, after which a firewall may have dropped the connection
# By kombu's driver type. `broker_transport_options` overrides each of them.
_DEFAULTS: dict[str, dict[str, object]] = {
    # Without `confirm_publish`, a publish returns before the broker has the message.
    "amqp": {"confirm_publish": True, "read_timeout": _TIMEOUT, "write_timeout": _TIMEOUT},
    "redis": {"socket_timeout": _TIMEOUT, "socket_connect_timeout": _TIMEOUT},
}


class Broker:
    """Keeps a scheduler's `connection` and `producer` usable. Both are cached properties."""

    def __init__(self, scheduler: Any, name: str = "Beat") -> None:
        self._scheduler, self._name = scheduler, name
        self._used_at = 0.0

    def connect(self) -> None:
        """Try each URL in `broker_url` once, from the one last used. Raise CannotSend if none."""
        connection = self._scheduler.connection
        driver = connection.transport.driver_type
        for option, value in _DEFAULTS.get(driver, {}).items():
            connection.transport_options.setdefault(option, value)
        if driver == "amqp" and connection.connected and monotonic() > self._used_at + _IDLE:
            try:
                connection.channel().close()  # a round trip; redis-py makes its own
            except Exception:
                self.disconnect()
        try:
            # kombu moves to the next URL before each retry.
            connection.ensure_connection(self._log_failover, max(len(connection.alt) - 1, 0))
        except Exception as error:
            self.disconnect()
            raise CannotSend(f"The broker: {describe(error)}") from None
        self._used_at = monotonic()

    def disconnect(self) -> None:
        """Drop the socket, without waiting for the broker to agree."""
        vars(self._scheduler).pop("producer", None)
        with suppress(Exception):
            self._scheduler.connection.collect()

    def _log_failover(self, error: Exception, interval: float) -> None:
        message = "%s cannot reach a broker, and tries the next: %s"
        logger.warning(message, self._name, describe(error))


def cause_of(error: BaseException) -> BaseException:
    """Celery and kombu wrap an error in its own text, and a timeout has none."""
    if isinstance(error, SchedulingError):
        error = error.__context__ or error
    return error if str(error) else error.__cause__ or error
