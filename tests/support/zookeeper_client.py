"""Plain clients, to look at ZooKeeper without going through the backend."""

import subprocess
from contextlib import closing, contextmanager

from kazoo.client import KazooClient

from .servers import HOST
from .waiting import TIMEOUT


@contextmanager
def connected(address, **arguments):
    with closing(KazooClient(address, **arguments)) as client:
        client.start()
        try:
            yield client
        finally:
            client.stop()


def zk_cli(server, script):
    """Type the lines of `script` into ZooKeeper's own shell."""
    jars = f"{server.jar}:{server.jar.with_name('commons-cli.jar')}"
    command = ["java", "-XX:TieredStopAtLevel=1", "-cp", jars, "org.apache.zookeeper.ZooKeeperMain"]
    subprocess.run(
        [*command, "-server", f"{HOST}:{server.port}"],
        input=f"{script}quit\n",
        text=True,
        timeout=TIMEOUT,
        check=True,
    )


def lock_paths(address):
    with connected(address) as client:
        return client.get_children("/distlock/locks")
