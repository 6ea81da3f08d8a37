"""Three ZooKeeper servers that elect a leader."""

from contextlib import suppress

from .servers import HOST, ZooKeeper, free_port
from .waiting import wait_until


class _Member(ZooKeeper):
    main_class = "org.apache.zookeeper.server.quorum.QuorumPeerMain"

    def config(self):
        return super().config() | {"initLimit": 50} | self.shared

    def ping(self):
        assert self.ask("ruok") == "imok"  # it cannot serve until it has a quorum

    def mode(self):
        with suppress(OSError):
            return self.ask("srvr").partition("Mode: ")[2].partition("\n")[0]


class Ensemble:
    def __init__(self, servers, sync_limit=10):
        """Followers give up on a silent leader after `sync_limit` tenths of a second."""
        self.members = [_Member(servers) for _ in range(3)]
        peers = {f"server.{n}": f"{HOST}:{free_port()}:{free_port()}" for n in (1, 2, 3)}
        for number, member in enumerate(self.members, 1):
            member.shared = peers | {"syncLimit": sync_limit}
            (member.folder / "data").mkdir()
            (member.folder / "data" / "myid").write_text(str(number))

    def start(self):
        for member in self.members:
            member.start()
        wait_until(lambda: all(member.mode() for member in self.members), timeout=90)

    def leader(self):
        return wait_until(lambda: next((m for m in self.members if m.mode() == "leader"), None))

    def remove(self):
        for member in self.members:
            member.remove()
