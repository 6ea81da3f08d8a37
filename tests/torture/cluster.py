"""The processes of a run, each behind links of its own."""

import itertools
import uuid

from tests.support.nodes import Node
from tests.support.relay import Relay

from . import actors

ROLES = {"seller": 3, "worker": 2, "beat": 3}


class Member:
    """A place in the cluster, which a new process takes when the last is killed."""

    def __init__(self, role, name, setup, sabotage, seeds):
        self.role, self.name, self._seeds = role, name, seeds
        self.broker_link = Relay(setup.broker.port)
        self._arguments = (setup.folder, setup.broker.url_at(self.broker_link.port), sabotage)
        self.database_links = [Relay(setup.database.port)] if setup.database else []
        self.lock_links = [Relay(port) for port in setup.lock_ports]
        database_port = self.database_links[0].port if setup.database else None
        self._settings = setup.settings(database_port, [link.port for link in self.lock_links])
        self.node = self.running = None

    def start(self):
        settings = self._settings | {"DISTLOCK_NODE": self.name}
        self.node = Node(self.name, settings, machine=uuid.uuid4().hex)
        self.node.call(actors.prepare, *self._arguments)
        arguments = (next(self._seeds),) if self.role == "seller" else ()
        self.running = self.node.start_on_main_thread(
            getattr(actors, f"run_{self.role}"), *arguments
        )

    def ask(self, function, *args):
        return self.node.start(function, *args).result()

    def close(self):
        if self.node:
            self.node.kill()
        for link in (*self.database_links, *self.lock_links, self.broker_link):
            link.close()


def start_members(setup, sabotage, seed):
    members, seeds = [], itertools.count(seed)
    for role, count in ROLES.items():
        for number in range(1, count + 1):
            member = Member(role, f"{role}-{number}", setup, sabotage, seeds)
            setup.callback(member.close)
            member.start()
            members.append(member)
    return members
