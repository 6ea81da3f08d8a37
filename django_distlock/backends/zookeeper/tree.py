"""The nodes of a ZooKeeper backend.

<root>/locks/<digest of the name>/<claim id>-<sequence>   ephemeral; holds the label
<root>/revoked/<claim id>                                 holds the path of the claim's node
"""

import time
from collections.abc import Iterator, Sequence
from typing import Any

from django_distlock import conf
from django_distlock.backends.base import NAMED_WAITERS, LockState
from django_distlock.backends.holder import read_label
from django_distlock.backends.zookeeper.session import Session
from django_distlock.utils.batches import batches
from django_distlock.utils.logs import BackgroundLogger
from django_distlock.utils.text import digest

with conf.needs_extra("zookeeper"):
    from kazoo.exceptions import NoNodeError
    from kazoo.protocol.serialization import (
        Create,
        Delete,
        Exists,
        GetACL,
        GetChildren,
        GetData,
        Sync,
    )
    from kazoo.security import ANYONE_ID_UNSAFE, OPEN_ACL_UNSAFE, Permissions

logger = BackgroundLogger()


def sequence(child: str) -> int:
    return int(child.partition("-")[2])


def claim_id(child: str) -> str:
    return child.partition("-")[0]


def listed(reply: Any) -> list[str]:
    """The children in a reply to GetChildren. A missing folder has none."""
    return [] if isinstance(reply, NoNodeError) else reply


def _lets_anyone_write(entry: Any) -> bool:
    return bool(entry.id == ANYONE_ID_UNSAFE and entry.perms & ~Permissions.READ)


class Tree:
    """Finds, lists and removes the nodes under one root."""

    def __init__(self, session: Session, root: str, acl: list[Any]) -> None:
        self._session, self._own_acl = session, acl
        self._has_warned = False
        self.locks, self.revoked = f"{root}/locks", f"{root}/revoked"

    def folder(self, name: str) -> str:
        return f"{self.locks}/{digest(name)}"

    def acl(self) -> list[Any]:
        """The ACL for a new node: our own login, and whoever else may use the `locks` folder.

        So processes with two passwords can share locks, for as long as that folder admits both.
        """
        if self._own_acl == OPEN_ACL_UNSAFE:
            return self._own_acl
        (reply,) = self._session.ask(GetACL(self.locks))
        shared = [] if isinstance(reply, NoNodeError) else reply[0]
        if not self._has_warned and any(map(_lets_anyone_write, shared)):
            self._has_warned = True
            logger.warning(
                "ZooKeeper's %s is open to clients with no password. "
                "Once every process has the PASSWORD, close it with `setAcl -R`.",
                self.locks,
            )
        return [*self._own_acl, *(entry for entry in shared if entry not in self._own_acl)]

    def make(self, path: str, acl: list[Any], data: bytes = b"") -> None:
        # From the bottom up, since we may lack the right to write to a parent that exists.
        while isinstance(self._session.ask(Create(path, data, acl, 0))[0], NoNodeError):
            self.make(path.rpartition("/")[0], acl)

    def find(self, folder: str, wanted_id: str) -> list[str]:
        """A claim's nodes, including one whose creation was never answered."""
        children = listed(self._session.ask(Sync(folder), GetChildren(folder, None))[1])
        return [f"{folder}/{child}" for child in children if claim_id(child) == wanted_id]

    def inspect(self, name: str | None) -> list[LockState]:
        folders = self._children(self.locks) if name is None else [self.folder(name)]
        revoked = self._children(self.revoked)
        queues = self._ask_each([GetChildren(folder, None) for folder in folders])
        paths = [
            [f"{folder}/{child}" for child in sorted(listed(queue), key=sequence)]
            for folder, queue in zip(folders, queues, strict=True)
        ]
        asked = [path for queue in paths for path in queue[: 1 + NAMED_WAITERS]]
        replies = zip(asked, self._ask_each([GetData(path, None) for path in asked]), strict=True)
        nodes = {path: node for path, node in replies if not isinstance(node, NoNodeError)}
        states = []
        for head, *waiting in filter(None, paths):
            if head in nodes:
                (label, stat), claim = nodes[head], claim_id(head.rpartition("/")[2])
                name, holder = read_label(label)
                age = max(time.time() - stat.created, 0)  # the wait for the lock included
                is_revoked = f"{self.revoked}/{claim}" in revoked
                first = tuple(read_label(nodes[path][0])[1] for path in waiting if path in nodes)
                states.append(
                    LockState(
                        name, claim, holder, stat.czxid, age, None, len(waiting), is_revoked, first
                    )
                )
        return states

    def prune(self) -> Iterator[int]:
        # The server refuses to delete a folder with a claim in it, and a claim that finds its
        # folder gone makes it again.
        for batch in batches(self._children(self.locks)):
            yield self._session.ask(*(Delete(folder, -1) for folder in batch)).count(True)
        for marker in self._children(self.revoked):
            (node,) = self._session.ask(GetData(marker, None))
            if isinstance(node, tuple) and not self._session.ask(Exists(node[0].decode(), None))[0]:
                self._session.ask(Delete(marker, -1))

    def _children(self, path: str) -> list[str]:
        children = listed(self._session.ask(Sync(path), GetChildren(path, None))[1])
        return [f"{path}/{child}" for child in children]

    def _ask_each(self, requests: Sequence[Any]) -> list[Any]:
        return [reply for batch in batches(requests) for reply in self._session.ask(*batch)]
