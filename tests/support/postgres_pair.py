"""A PostgreSQL primary and its synchronous standby, behind one address that a failover moves."""

import time
from contextlib import closing

from .database_faults import Admin
from .relay import Relay
from .servers import HOST, USER, Postgres
from .waiting import wait_until


class _Address(Relay):
    def move(self, port):
        self.cut()
        self._target = (HOST, port)
        self.heal()


class _Member(Postgres):
    def __init__(self, servers, upstream_port):
        super().__init__(servers)
        self._upstream = f"host={HOST} port={upstream_port} user={USER}"

    def copy(self, primary):
        source = ["-h", HOST, "-p", primary.port, "-U", USER]
        quick = ["--checkpoint=fast", "--no-sync", "--no-manifest"]
        self.run(["pg_basebackup", *source, "-D", "data", "--write-recovery-conf", *quick])

    def command(self):
        settings = {
            # Also once it is promoted: no commit is confirmed until it has a standby of its own.
            "synchronous_standby_names": "*",
            "primary_conninfo": self._upstream,
            "wal_retrieve_retry_interval": "100ms",
            "wal_keep_size": "128MB",
        }
        return [*super().command(), *(f"--{name}={value}" for name, value in settings.items())]


class PostgresPair:
    """Like a `Postgres`. To kill, stop or freeze it is to do that to its primary."""

    programs, files = (*Postgres.programs, "pg_basebackup"), ()
    driver, vendor, packages = Postgres.driver, Postgres.vendor, Postgres.packages
    database = Postgres.database

    def __init__(self, servers):
        self._servers, self._address, self._replication = servers, _Address(0), _Address(0)
        self.port, self.standby = self._address.port, None
        self.primary = _Member(servers, self._replication.port)

    def __getattr__(self, action):
        return getattr(self.primary, action)

    def start(self):
        self.primary.start()
        if not self.standby:
            for address in (self._address, self._replication):
                address.move(self.primary.port)
            self.standby = _Member(self._servers, self._replication.port)
            self.standby.copy(self.primary)
        self.standby.start()
        self._wait_for_standby()

    def fail_over(self, lag):
        """Kill the primary, promote the standby, move the address and build a new standby.

        The standby hears nothing for the last `lag` seconds. So whatever the primary has
        committed without waiting for it is really lost.
        """
        self._wait_for_standby()
        self._replication.cut()
        time.sleep(lag)
        self.primary.remove()
        self.primary, self.standby = self.standby, None
        with closing(Admin(self.primary)) as admin:
            assert admin.run("SELECT pg_promote()") == [(True,)]
        self.start()

    def remove(self):
        for member in filter(None, (self.standby, self.primary)):
            member.remove()
        self._address.close()
        self._replication.close()

    def _wait_for_standby(self):
        with closing(Admin(self.primary)) as admin:
            [(written,)] = admin.run("SELECT pg_current_wal_flush_lsn()::text")
            has_it = f"sync_state = 'sync' AND flush_lsn >= '{written}'"
            wait_until(lambda: admin.run(f"SELECT 1 FROM pg_stat_replication WHERE {has_it}"))
