"""Redis behind a password, an ACL user, TLS or Sentinel. Get each with `servers.get(kind)`."""

import trustme

from .relay import AnnouncedPorts
from .servers import HOST, PASSWORD, USER, Redis, free_port
from .waiting import wait_until


class PasswordRedis(Redis):
    arguments = ("--requirepass", PASSWORD)

    def client(self):
        import redis

        return redis.Redis.from_url(f"redis://:{PASSWORD}@{HOST}:{self.port}")


class AclRedis(PasswordRedis):
    """As on a hosted server, USER has only its own keys, and neither CONFIG nor KEYS."""

    password = f"{PASSWORD}-either"
    arguments = (
        *PasswordRedis.arguments,
        *("--user", USER, "on", f">{password}", "~distlock:*", "+@all", "-@dangerous"),
    )


class TlsRedis(Redis):
    """Speaks TLS on `tls_port`, with a certificate signed by `authority`."""

    def prepare(self):
        self.tls_port, self.authority = free_port(), _Certificate(self.folder).authority
        self.arguments = (
            *("--tls-port", self.tls_port, "--tls-auth-clients", "no"),
            *("--tls-cert-file", "pem", "--tls-key-file", "pem"),
        )


class _Member(Redis):
    """A server of a SentinelGroup. With a `certificate`, it speaks nothing but TLS."""

    password = certificate = None

    def command(self):
        return [*super().command(), *self._security()]

    def client(self):
        import redis

        if not self.certificate:
            return redis.Redis.from_url(f"redis://:{self.password or ''}@{HOST}:{self.port}")
        url = f"rediss://:{self.password or ''}@{HOST}:{self.port}"
        return redis.Redis.from_url(url, ssl_ca_certs=self.certificate.authority)

    def _security(self):
        if self.password:
            yield from ("--requirepass", self.password, "--masterauth", self.password)
        if self.certificate:
            yield from ("--port", 0, "--tls-port", self.port, "--tls-replication", "yes")
            yield from ("--tls-cert-file", self.certificate.pem)
            yield from ("--tls-key-file", self.certificate.pem)
            yield from ("--tls-ca-cert-file", self.certificate.authority)
            yield from ("--tls-auth-clients", "no")


class _Sentinel(_Member):
    def command(self):
        listen = ("--bind", HOST, "--port", self.port)
        return [*self.programs, "sentinel.conf", "--sentinel", *listen, *self._security()]


class _Certificate:
    """The paths of a certificate for HOST with its key, and of the authority that signed it."""

    def __init__(self, folder):
        self.pem, self.authority = str(folder / "pem"), str(folder / "authority.pem")
        signer = trustme.CA()
        signer.cert_pem.write_to_path(self.authority)
        signer.issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(self.pem)


class SentinelGroup:
    """A primary, its replica and one Sentinel. Use it in a `with`.

    With `passwords`, the Sentinel has one password and the other two have another.
    """

    service = "locks"

    def __init__(self, servers, *, passwords=False, tls=False):
        servers.get(Redis)  # skips the test if Redis is not installed
        self._members = _Member(servers), _Member(servers), _Sentinel(servers)
        self.primary, self.replica, self.sentinel = self._members
        self.certificate = _Certificate(self.sentinel.folder) if tls else None
        for member in self._members:
            member.certificate = self.certificate
        if passwords:
            self.primary.password = self.replica.password = PASSWORD
            self.sentinel.password = "nor-the-sentinels"

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        for member in self._members:
            member.remove()

    def cache(self):
        """An entry for CACHES."""
        tls = {"ssl": True, "ssl_ca_certs": self.certificate.authority} if self.certificate else {}
        return {
            "BACKEND": "django_redis.cache.RedisCache",
            "LOCATION": f"redis://{self.service}/1",
            "OPTIONS": {
                "CLIENT_CLASS": "django_redis.client.SentinelClient",
                "CONNECTION_FACTORY": "django_redis.pool.SentinelConnectionFactory",
                "SENTINELS": [(HOST, self.sentinel.port)],
                "SENTINEL_KWARGS": {"password": self.sentinel.password, **tls},
                "PASSWORD": self.primary.password,
                "CONNECTION_POOL_KWARGS": tls,
            },
        }

    def fail_over(self):
        """Kill the primary once the replica has caught up, and wait for Sentinel to promote it."""
        with self.primary.client() as client:
            written = client.info("replication")["master_repl_offset"]
        with self.replica.client() as client:
            wait_until(lambda: client.info("replication")["slave_repl_offset"] >= written)
        self.primary.kill()
        with self.sentinel.client() as client:
            # Impatient only now, or a busy machine would cause failovers of its own.
            client.sentinel_set(self.service, "down-after-milliseconds", 1000)
            wait_until(lambda: client.sentinel_master(self.service)["port"] == self.replica.port)
            client.sentinel_set(self.service, "down-after-milliseconds", 60_000)
        self.primary, self.replica = self.replica, self.primary

    def rejoin(self):
        """Bring the killed primary back as the replica, ready for another failover."""
        with self.primary.client() as client:
            client.config_set("repl-diskless-sync-delay", 0)
        self.replica.arguments = ("--replicaof", HOST, self.primary.port)
        self.replica.start()
        self._wait_for_replica()

    def _wait_for_replica(self):
        with self.replica.client() as client:
            wait_until(lambda: client.info("replication")["master_link_status"] == "up")
        with self.sentinel.client() as client:
            wait_until(
                lambda: any(r["flags"] == "slave" for r in client.sentinel_slaves(self.service))
            )

    def _start(self):
        self.primary.arguments = ("--repl-diskless-sync-delay", 0)
        self.primary.start()
        self.replica.arguments = ("--replicaof", HOST, self.primary.port)
        self.replica.start()
        with self.replica.client() as client:
            wait_until(lambda: client.info("replication")["master_link_status"] == "up")
        (self.sentinel.folder / "sentinel.conf").write_text(
            f"sentinel monitor {self.service} {HOST} {self.primary.port} 1\n"
            f"sentinel down-after-milliseconds {self.service} 60000\n"
            f"sentinel failover-timeout {self.service} 4000\n"
            + (f"sentinel auth-pass {self.service} {PASSWORD}\n" if self.primary.password else "")
        )
        self.sentinel.start()
        self._wait_for_replica()


class RedisQuorum:
    """Three independent servers, for Redlock. What is done to it is done to each of `members`."""

    programs, files, driver, packages = Redis.programs, (), Redis.driver, Redis.packages

    def __init__(self, servers, size=3):
        self.members = [Redis(servers) for _ in range(size)]
        self.port = tuple(member.port for member in self.members)

    def __getattr__(self, action):
        return lambda: [getattr(member, action)() for member in self.members]


class ClusterMember(Redis):
    """One node of a RedisCluster."""

    def prepare(self):
        self.bus_port = free_port()
        self.arguments = (
            *self.arguments,
            *("--cluster-enabled", "yes", "--cluster-port", self.bus_port),
            # Patient, or a busy machine would cause failovers of its own.
            *("--cluster-node-timeout", 60_000, "--cluster-allow-replica-migration", "no"),
            *("--repl-diskless-sync-delay", 0),
        )

    def call(self, *command):
        """The reply as Redis sent it."""
        with self.client() as client:
            return client.execute_command(*(str(word).encode() for word in command))

    @property
    def id(self):
        return self.call("CLUSTER", "MYID").decode()

    @property
    def is_primary(self):
        return self.call("ROLE")[0] == b"master"

    def slot_map(self):
        """Each range of slots, with the ports of its primary and then its replicas."""
        return {
            (first, last): [node[1] for node in nodes]
            for first, last, *nodes in self.call("CLUSTER", "SLOTS")
        }


class RedisCluster(RedisQuorum):
    """Three shards, then any `spares`, which have no slots. They can become replicas."""

    def __init__(self, servers, spares=0, member=ClusterMember):
        self.members = [member(servers) for _ in range(3 + spares)]
        self.port = AnnouncedPorts(member.port for member in self.members)

    def prepare(self):
        for number, member in enumerate(self.members):
            member.prepare()
            member.start()
            member.call("CLUSTER", "SET-CONFIG-EPOCH", number + 1)
            if number < 3:
                first, end = (16384 * each // 3 for each in (number, number + 1))
                member.call("CLUSTER", "ADDSLOTS", *range(first, end))
            for other in self.members[:number]:
                member.call("CLUSTER", "MEET", HOST, other.port, other.bus_port)

    def start(self):
        for member in self.members:
            member.start()
        self.settle()

    def settle(self):
        """Wait until the nodes that are running agree on who has each slot, and serve it."""
        running = [member for member in self.members if member.process and not member.frozen]

        def agree():
            maps = [{slots: ports[0] for slots, ports in m.slot_map().items()} for m in running]
            infos = [member.call("CLUSTER", "INFO") for member in running]
            nodes = [member.call("CLUSTER", "NODES") for member in running]
            return (
                all(each == maps[0] for each in maps)
                and all(b"cluster_state:ok" in info for info in infos)
                and not any(b"handshake" in each for each in nodes)
            )

        wait_until(agree)

    def slot_of(self, prefix):
        """The slot of a PREFIX that has no odd characters."""
        from redis.crc import key_slot

        return key_slot(prefix.encode())

    def owner(self, slot):
        running = next(member for member in self.members if member.process and not member.frozen)
        (port,) = (p[0] for (first, last), p in running.slot_map().items() if first <= slot <= last)
        return self.members[self.port.index(port)]

    def migration(self, slot, target=None):
        """Begin to move a slot, by default to another primary."""
        source = self.owner(slot)
        at = self.members.index(source)
        others = self.members[at + 1 :] + self.members[:at]
        target = target or next(member for member in others if member.is_primary)
        return Migration(self, slot, source, target)

    def replicate(self, replica, primary):
        replica.call("CLUSTER", "REPLICATE", primary.id)
        self.wait_for_replica(replica, primary)

    def wait_for_replica(self, replica, primary):
        """Wait until it has caught up, and every running node knows it as a replica."""
        with primary.client() as client:
            written = client.info("replication")["master_repl_offset"]
        with replica.client() as client:
            wait_until(lambda: client.info("replication").get("master_link_status") == "up")
            wait_until(lambda: client.info("replication")["slave_repl_offset"] >= written)
        known = f"slave {primary.id}".encode()
        for member in self.members:
            wait_until(lambda member=member: known in member.call("CLUSTER", "NODES"))

    def promote(self, replica):
        """Hold the election for a dead or frozen primary now, not after the nodes' timeout."""
        replica.call("CLUSTER", "FAILOVER", "FORCE")
        wait_until(lambda: replica.is_primary)
        self.settle()

    def elect(self, replica):
        """Let the nodes notice a dead primary by themselves, and wait for them to replace it."""
        running = [member for member in self.members if member.process]
        for member in running:
            member.call("CONFIG", "SET", "cluster-node-timeout", 500)
        wait_until(lambda: replica.is_primary)
        for member in running:
            member.call("CONFIG", "SET", "cluster-node-timeout", 60_000)
        self.settle()


class Migration:
    """The steps of `redis-cli --cluster reshard` for one slot, so that a test can stop halfway."""

    def __init__(self, cluster, slot, source, target):
        self.cluster, self.slot, self.source, self.target = cluster, slot, source, target
        target.call("CLUSTER", "SETSLOT", slot, "IMPORTING", source.id)
        source.call("CLUSTER", "SETSLOT", slot, "MIGRATING", target.id)

    def keys_left(self):
        keys = self.source.call("CLUSTER", "GETKEYSINSLOT", self.slot, 1000)
        return [key.decode() for key in keys]

    def move(self, *keys):
        """Raises if the target already has one of them."""
        self.source.call("MIGRATE", HOST, self.target.port, "", 0, 30_000, "KEYS", *keys)

    def finish(self):
        while keys := self.keys_left():
            self.move(*keys)
        others = [member for member in self.cluster.members if member.is_primary]
        for member in dict.fromkeys((self.target, self.source, *others)):
            member.call("CLUSTER", "SETSLOT", self.slot, "NODE", self.target.id)
        self.cluster.settle()
