"""How to start a throw-away Redis or ZooKeeper from the installed programs."""

import shutil
import socket
from abc import ABC, abstractmethod
from pathlib import Path

HOST = "127.0.0.1"


class NotInstalled(Exception):
    pass


class Server(ABC):
    name: str
    program: str
    files: tuple[Path, ...] = ()
    package: str  # Debian's
    question: bytes
    answer: bytes  # what it replies with once it serves clients

    def __init__(self) -> None:
        if not shutil.which(self.program):
            raise self._not_installed(f"{self.program} is not on PATH")
        for file in self.files:
            if not file.is_file():
                raise self._not_installed(f"{file} is missing")
        with socket.socket() as probe:
            probe.bind((HOST, 0))
            self.port: int = probe.getsockname()[1]
        self.address = f"{HOST}:{self.port}"

    def _not_installed(self, cause: str) -> NotInstalled:
        return NotInstalled(
            f"{self.name} is not installed: {cause}. Run: sudo apt-get install {self.package}"
        )

    @abstractmethod
    def prepare(self, folder: Path) -> list[str]:
        """Return the command to run in `folder`, after writing the files that it needs."""

    def answers(self) -> bool:
        try:
            with socket.create_connection((HOST, self.port), timeout=1) as link:
                link.sendall(self.question)
                with link.makefile("rb") as reply:
                    return reply.readline().startswith(self.answer)
        except OSError:
            return False


class Redis(Server):
    name = "Redis"
    program = package = "redis-server"
    question, answer = b"PING\r\n", b"+PONG"

    def prepare(self, folder: Path) -> list[str]:
        return [self.program, "--bind", HOST, "--port", str(self.port), "--save", ""]


class ZooKeeper(Server):
    name = "ZooKeeper"
    program = "java"
    jar = Path("/usr/share/java/zookeeper.jar")
    files = (jar,)
    package = "zookeeper"
    question, answer = b"srvr", b"Zookeeper version"

    def prepare(self, folder: Path) -> list[str]:
        config = {
            "clientPortAddress": HOST,
            "clientPort": self.port,
            "dataDir": "data",
            "preAllocSize": 1024,
            "admin.enableServer": "false",
            "tickTime": 200,
            # The default is 20 ticks, which would cut the lease short.
            "maxSessionTimeout": 60_000,
        }
        (folder / "zoo.cfg").write_text("".join(f"{k}={v}\n" for k, v in config.items()))
        # With its performance data on, a killed JVM leaves a file in /tmp.
        java = [self.program, "-Xmx256m", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData"]
        main_class = "org.apache.zookeeper.server.ZooKeeperServerMain"
        return [*java, "-cp", str(self.jar), main_class, "zoo.cfg"]


SERVERS: dict[str, type[Server]] = {"redis": Redis, "zookeeper": ZooKeeper}
