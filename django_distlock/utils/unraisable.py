"""Catching the exceptions that Python drops, such as one that is raised in a `__del__`.

A signal's handler runs wherever the main thread happens to be. If that is a `__del__`, its
`SystemExit` is only printed, and the process goes on as if no signal had come.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def catching_unraisable(catch: Callable[[BaseException], bool]) -> Iterator[None]:
    """Offer `catch` each exception that Python drops. If it returns False, Python prints it."""
    earlier = sys.unraisablehook

    def hook(unraisable: "sys.UnraisableHookArgs") -> None:
        if unraisable.exc_value is None or not catch(unraisable.exc_value):
            earlier(unraisable)

    sys.unraisablehook = hook
    try:
        yield
    finally:
        if sys.unraisablehook is hook:  # or the block has installed a hook of its own
            sys.unraisablehook = earlier
