"""A plain kazoo client, to look at ZooKeeper without going through the backend."""

from contextlib import closing, contextmanager

from kazoo.client import KazooClient


@contextmanager
def connected(address, **arguments):
    with closing(KazooClient(address, **arguments)) as client:
        client.start()
        try:
            yield client
        finally:
            client.stop()


def lock_paths(address):
    with connected(address) as client:
        return client.get_children("/distlock/locks")
