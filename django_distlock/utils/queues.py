"""Messages for one reader, from any thread or signal handler.

Not queue.Queue, whose locks a signal can leave held. Nor SimpleQueue: in Python 3.10 and 3.11 at
least, its `get` waits for ever if the timeout ends at the wrong moment.
"""

from contextlib import suppress
from queue import Empty
from threading import Lock
from typing import Generic, TypeVar

from django_distlock.utils.clock import monotonic

T = TypeVar("T")


class SignalSafeQueue(Generic[T]):
    def __init__(self) -> None:
        self._messages: list[T] = []
        self._wakeup = Lock()  # `put` releases it, which wakes the reader

    def put(self, message: T) -> None:
        self._messages.append(message)
        with suppress(RuntimeError):  # it is released already
            self._wakeup.release()

    def get(self, timeout: float) -> T:
        """The oldest message. Raise queue.Empty if none comes in `timeout` seconds."""
        deadline = monotonic() + timeout
        while not self._messages:
            if not self._wakeup.acquire(timeout=max(deadline - monotonic(), 0)):
                raise Empty
        return self._messages.pop(0)

    def __len__(self) -> int:
        return len(self._messages)
