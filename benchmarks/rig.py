"""Servers with durable commits, processes to run on, and the reporting of rounds."""

import tempfile
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

from tests.support.nodes import Node
from tests.support.servers import Servers, is_installed
from tests.support.stores import STORES, Store, use_settings


class Rig:
    def __init__(self, rounds, seconds, only, runs):
        self.rounds, self.seconds, self._only, self.runs = rounds, seconds, only, runs
        self._servers = Servers(durable=True)

    def close(self):
        self._servers.close()

    def stores(self, *names):
        """Those that are wanted and can be started."""
        for name in names:
            needed = filter(None, (STORES[name].database, STORES[name].lock_server))
            if missing := [kind.packages for kind in needed if not is_installed(kind)]:
                print(f"  {name} is left out: sudo apt-get install {' '.join(missing)}")
            elif self._only in name:
                yield name

    def server(self, name):
        """The server that has a store's locks."""
        return self._servers.get(STORES[name].lock_server or STORES[name].database)

    @contextmanager
    def nodes(self, name, count, **keys):
        """Processes on an empty store, which this process is pointed at too."""
        with ExitStack() as stack:
            store = Store(
                name, self._servers, Path(stack.enter_context(tempfile.TemporaryDirectory()))
            )
            stack.enter_context(use_settings(store.settings(**keys)))
            store.empty()
            nodes = []
            for number in range(count):
                nodes.append(
                    Node(f"node-{number}", store.settings(**keys), machine=uuid.uuid4().hex)
                )
                stack.callback(nodes[-1].kill)
            yield nodes

    def alternate(self, measures):
        """Each measure's results. Each has a round to warm up, and takes turns going first."""
        results = {name: [] for name in measures}
        for number in range(self.rounds + 1):
            for name in list(measures)[:: -1 if number % 2 else 1]:
                results[name].append(measures[name]())
        return {name: values[1:] for name, values in results.items()}


def spread(values, digits=0):
    middle, low, high = (f"{f(values):,.{digits}f}" for f in (median, min, max))
    return f"{middle} [{low} to {high}]"


def ratio(ours, theirs):
    """Round by round, so that a slow spell of the machine cancels out."""
    return spread([a / b for a, b in zip(ours, theirs, strict=True)], 2)


def show(*cells):
    print("  " + "".join(f"{cell:<33} " for cell in cells).rstrip(), flush=True)
