"""Job control for a command that is in a process group of its own."""

import os
import signal
from contextlib import suppress

from django_distlock.management.program.exits import handling


def pass_terminal(owner: int, heir: int) -> bool:
    """Move the foreground from one process group to another, if the first has it."""
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        if os.tcgetpgrp(terminal.fileno()) == owner:
            with handling([signal.SIGTTOU], signal.SIG_IGN):
                os.tcsetpgrp(terminal.fileno(), heir)
            return True
    return False


def offer_terminal(group: int) -> bool:
    """Hand it over unasked only if no calling script, or pager in our pipeline, needs it."""
    alone = os.getpgrp() == os.getpid() and os.isatty(0) and os.isatty(1)
    return alone and pass_terminal(os.getpgrp(), group)


def answer_stop(group: int, cause: int) -> bool:
    """Give a stopped command the terminal, or stop with it. True if it is then to continue."""
    wants_terminal = cause in (signal.SIGTTIN, signal.SIGTTOU)
    if wants_terminal and pass_terminal(os.getpgrp(), group):
        return True
    had_terminal = pass_terminal(group, os.getpgrp())
    if cause == signal.SIGSTOP and not had_terminal:
        return False  # whoever stopped it will continue it
    with handling([signal.SIGTSTP], signal.SIG_DFL):
        # What came from the terminal was meant for the shell's whole job.
        os.kill(0 if had_terminal or wants_terminal else os.getpid(), signal.SIGTSTP)
    offer_terminal(group)
    return True
