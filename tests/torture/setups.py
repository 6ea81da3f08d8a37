"""The servers that a run uses, and the settings that reach them."""

from contextlib import ExitStack

from tests.support.ensemble import Ensemble
from tests.support.forks import Forks
from tests.support.postgres_pair import PostgresPair
from tests.support.redis_servers import RedisCluster, RedisQuorum, SentinelGroup
from tests.support.servers import HOST, MariaDB, PgBouncer, Postgres, Redis, Servers, ZooKeeper
from tests.support.stores import SQLITE
from tests.support.zookeeper_client import lock_paths

from .actors import LEASE

# The database, the lock server and whether the table is its fallback.
SETUPS = {
    "postgres": (Postgres, None, False),
    "failover": (PostgresPair, None, False),
    "pgbouncer": (PgBouncer, None, False),
    "mariadb": (MariaDB, None, False),
    "sqlite": (None, None, False),
    "redis": (Postgres, Redis, False),
    "sentinel": (Postgres, SentinelGroup, False),
    "cluster": (Postgres, RedisCluster, False),
    "redlock": (Postgres, RedisQuorum, False),
    "zookeeper": (Postgres, ZooKeeper, False),
    "ensemble": (Postgres, Ensemble, False),
    "redis+table": (Postgres, Redis, True),
    "zookeeper+table": (Postgres, ZooKeeper, True),
}
_NEVER_EXPIRE = {
    b"distlock:redlock",
    b"distlock:default:state",
    b"distlock:{distlock}:default:state",
}


class Setup(ExitStack):
    def __init__(self, name, folder, broker):
        super().__init__()
        self.name, self.folder, self.broker = name, folder, broker
        self._database_kind, self.kind, self.has_fallback = SETUPS[name]

    def start(self):
        servers = Servers()
        self.callback(servers.close)
        self.database = self._database_kind and servers.get(self._database_kind)
        self.locks, self.lock_ports = None, []
        if self.kind is SentinelGroup:
            # Sentinel hands out the primary's own address, so no relay can stand before it.
            self.locks = self.enter_context(SentinelGroup(servers))
        elif self.kind is RedisCluster:
            servers.get(Redis).stop()  # only to learn whether it is installed
            self.locks = RedisCluster(servers, spares=1)
            self.callback(self.locks.remove)
            self.locks.prepare()
            self.locks.start()
            self.slot, self.lock_ports = self.locks.slot_of("distlock"), self.locks.port
            self.locks.replicate(self.locks.members[3], self.redis)
        elif self.kind is Ensemble:
            servers.get(ZooKeeper).stop()  # only to learn whether it is installed
            self.locks = Ensemble(servers)
            self.callback(self.locks.remove)
            self.locks.start()
            self.lock_ports = [member.port for member in self.locks.members]
        elif self.kind:
            self.locks = servers.get(self.kind)
            self.lock_ports = self.locks.port if self.kind is RedisQuorum else [self.locks.port]

    def start_forks(self):
        self.forks = Forks("tests.torture.program")
        self.callback(self.forks.close)

    def settings(self, database_port=None, lock_ports=None):
        if self.database:
            database = self.database.database() | {"PORT": database_port or self.database.port}
        else:
            options = {"init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL"}
            options["transaction_mode"] = "IMMEDIATE"
            database = {"ENGINE": SQLITE, "NAME": str(self.folder / "db"), "OPTIONS": options}
        values, alias = {"DATABASES": {"default": database}}, {"LEASE": LEASE}
        addresses = [f"{HOST}:{port}" for port in lock_ports or self.lock_ports]
        if self.kind is SentinelGroup:
            values["CACHES"] = {"default": self.locks.cache()}
            alias |= _backend("redis.RedisBackend", CACHE="default")
        elif self.kind is Redis:
            alias |= _backend("redis.RedisBackend", URL=f"redis://{addresses[0]}/1")
        elif self.kind is RedisCluster:
            alias |= _backend("redis.RedisBackend", URL=f"redis://{addresses[0]}", CLUSTER=True)
        elif self.kind is RedisQuorum:
            alias |= _backend("redlock.RedlockBackend", URLS=[f"redis://{a}" for a in addresses])
        elif self.kind:
            alias |= _backend("zookeeper.ZooKeeperBackend", HOSTS=addresses)
        if self.has_fallback:
            return values | {"DISTLOCK": {"default": alias | {"FALLBACK": "table"}, "table": {}}}
        return values | {"DISTLOCK": {"default": alias}}

    @property
    def redis(self):
        """The server that holds the locks now, if it is a Redis."""
        if self.kind is SentinelGroup:
            return self.locks.primary
        if self.kind is RedisCluster:
            return self.locks.owner(self.slot)
        return self.locks if self.kind is Redis else None

    def leftovers(self):
        """Keys or nodes on the lock server."""
        if self.kind in (RedisCluster, RedisQuorum):
            return [key for keys in map(_keys, self.locks.members) for key in keys - _NEVER_EXPIRE]
        if self.redis:
            return list(_keys(self.redis, database=1) - _NEVER_EXPIRE)
        if self.kind:
            server = self.locks.leader() if self.kind is Ensemble else self.locks
            return [line for line in server.ask("dump").splitlines() if "/locks/" in line]
        return None

    def lock_paths(self):
        if self.kind not in (ZooKeeper, Ensemble):
            return []
        return lock_paths(f"{HOST}:{self.lock_ports[0]}")


def _keys(server, database=0):
    with server.client() as client:
        if database:
            client.select(database)
        return set(client.keys())


def _backend(path, **options):
    return {"BACKEND": f"django_distlock.backends.{path}", "OPTIONS": options}
