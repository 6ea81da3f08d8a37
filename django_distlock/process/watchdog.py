"""A script that kills a process group when its input ends, or at the last deadline sent.

Each line of input is "GROUP DEADLINE". The argument is the path of utils/clock.py, since
importing the package would load Django.
"""

import os
import runpy
import select
import signal
import sys
from contextlib import suppress


def main() -> None:
    # A service manager signals every process of a unit, and the command may outlive that.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    monotonic = runpy.run_path(sys.argv[1])["monotonic"]
    with open(0, "rb", buffering=0) as pipe:
        if not (line := pipe.readline()):
            return
        group, deadline = line.split()
        while line and (left := float(deadline) - monotonic()) > 0:
            # In short steps, since select() does not count the time that the machine sleeps.
            if select.select([pipe], [], [], min(left, 0.1))[0] and (line := pipe.readline()):
                deadline = line.split()[1]
    with suppress(ProcessLookupError):
        os.killpg(int(group), signal.SIGKILL)


if __name__ == "__main__":
    main()
