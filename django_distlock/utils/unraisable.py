"""Catching the exceptions that Python drops, such as one that is raised in a `__del__`.

A signal's handler runs wherever the main thread happens to be. If that is a `__del__`, its
`SystemExit` is only printed, and the process goes on as if no signal had come.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def catching_unraisable(
    kinds: tuple[type[BaseException], ...], handle: Callable[[BaseException], object]
) -> Iterator[None]:
    """Inside the block, pass `handle` each exception of these kinds that this thread drops."""
    earlier, thread = sys.unraisablehook, threading.get_ident()

    def hook(unraisable: "sys.UnraisableHookArgs") -> None:
        if isinstance(unraisable.exc_value, kinds) and threading.get_ident() == thread:
            handle(unraisable.exc_value)
        else:
            earlier(unraisable)

    sys.unraisablehook = hook
    try:
        yield
    finally:
        if sys.unraisablehook is hook:  # or the block has installed a hook of its own
            sys.unraisablehook = earlier
