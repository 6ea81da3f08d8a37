"""Locks in ZooKeeper: ephemeral sequential nodes, each of which watches the one before it."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from threading import RLock
from typing import Any

from django_distlock import conf
from django_distlock.backends.base import (
    Backend,
    Busy,
    Claim,
    Grant,
    LockState,
    Refused,
    RetryLater,
    batches,
)
from django_distlock.backends.zookeeper import options
from django_distlock.backends.zookeeper.session import Denied, Session
from django_distlock.backends.zookeeper.tree import Tree, claim_id, listed, sequence
from django_distlock.errors import LockUnavailable
from django_distlock.utils.clock import monotonic
from django_distlock.utils.threads import LazyThread

with conf.needs_extra("zookeeper"):
    from kazoo.exceptions import NoNodeError
    from kazoo.protocol.serialization import (
        CheckVersion,
        Create2,
        Delete,
        Exists,
        GetChildren,
        GetData,
        SetData,
        Transaction,
    )

_EPHEMERAL_SEQUENTIAL = 3
_LAST_SEQUENCE = 2**31 - 1
# Followers give up on a frozen leader after syncLimit ticks, usually 10 s, and then elect another.
_FAILOVER_TIME = 20.0
_IN_DOUBT = "in doubt"  # the state of a claim that may have a node, at a path we do not know
_LOOK_AGAIN = RetryLater("The queue in ZooKeeper kept changing.", 0)


@dataclass(eq=False)
class _Node:
    claim: Claim
    path: str
    token: int
    session: int
    first: bool = False
    watching: Busy | None = None

    def hear(self, event: Any) -> None:
        # Only a holder's release changes a node. One that is merely deleted may have been waiting.
        self.first = self.first or event.type == "CHANGED"
        self.watching = None
        self.claim.wake()


class ZooKeeperBackend(Backend):
    option_names = options.NAMES

    def __init__(self, config: conf.AliasConfig) -> None:
        super().__init__(config)
        root, acl, arguments = options.parse(config, self.options)
        self._session = Session(config, arguments, self.timeout)
        self._tree = Tree(self._session, root, acl)
        self._orphans: dict[Claim, None] = {}
        self._last_asked: dict[Claim, float] = {}  # by each waiter
        self._first_failure = self._last_failure = -math.inf  # of claims, in the current outage
        self._mutex = RLock()
        # Keeps the sweeper's search for a claim's lost node from finding the claim's next node.
        self._deleting = RLock()
        self._sweeper = LazyThread(
            "zookeeper-sweeper", self._sweep, lambda: self._orphans or self._last_asked
        )

    def claim(self, claim: Claim, *, queue: bool) -> Grant | Busy | RetryLater:
        with self._mutex:
            self._last_asked.pop(claim, None)
        asked = monotonic()
        try:
            for _ in range(10):
                answer = self._claim(claim, queue)
                if answer is not _LOOK_AGAIN:
                    break
            self._last_failure = -math.inf
        except Refused:
            raise
        except LockUnavailable as error:
            if not (self._is_failing_over(asked) and queue):
                raise
            answer = RetryLater(str(error), 0.1)
        if queue and not isinstance(answer, Grant):
            self._last_asked[claim] = monotonic()
            self._sweeper.start()
        return answer

    def _is_failing_over(self, asked: float) -> bool:
        """Note that a claim failed. True if another server or a new leader may soon answer it."""
        if asked > self._last_failure + _FAILOVER_TIME:
            self._first_failure = asked
        self._last_failure = monotonic()
        return (
            self._session.may_fail_over
            and self._last_failure < self._first_failure + _FAILOVER_TIME
            and not self.config.fallback  # which must see the failures, to decide on a switch
        )

    def _claim(self, claim: Claim, queue: bool) -> Grant | Busy | RetryLater:
        session, folder, node = self._session, self._tree.folder(claim.name), claim.state
        known = node
        if not isinstance(node, _Node):
            node, line = self._create(claim, folder)
        else:
            confirmed, watching = session.confirmed_at(node.session), node.watching
            if monotonic() < confirmed + session.granted / 4:
                if node.first:
                    return Grant(node.token, session.valid_until(confirmed))
                if watching and watching.ahead > 8:  # a long line would make listings costly
                    return watching
            sent = monotonic()
            check, line = session.ask(_check([node]), GetChildren(folder, None))
            if check != [True] or node.session != session.id:
                claim.state = _IN_DOUBT
                return _LOOK_AGAIN
            session.confirm(node.session, sent)
        return self._read_line(node, folder, listed(line), queue, is_new=node is not known)

    def _create(self, claim: Claim, folder: str) -> tuple[_Node, Any]:
        if claim.state is _IN_DOUBT:
            with self._deleting:
                self._delete_by_id(claim)
        self._session.connect()  # a claim that was never sent needs no sweeping
        acl, stem = self._tree.acl(), f"{folder}/{claim.id}-"
        self._session.reserve(claim, f"{stem}{_LAST_SEQUENCE}")
        claim.state = _IN_DOUBT
        create = Create2(stem, claim.label.encode(), acl, _EPHEMERAL_SEQUENTIAL)
        while True:
            sent = monotonic()
            created, line = self._session.ask(create, GetChildren(folder, None))
            if not isinstance(created, Exception):
                break
            self._tree.make(folder, acl)
        path, stat = created
        if not 0 <= sequence(path.rpartition("/")[2]) < _LAST_SEQUENCE:
            raise Refused(f"{folder} is out of sequence numbers: run `distlock prune`.")
        claim.state = node = _Node(claim, path, stat.czxid, stat.ephemeralOwner)
        self._session.confirm(node.session, sent)
        return node, line

    def _read_line(
        self, node: _Node, folder: str, line: list[str], queue: bool, is_new: bool
    ) -> Grant | Busy | RetryLater:
        session, own = self._session, node.path.rpartition("/")[2]
        if own not in line:
            return _LOOK_AGAIN
        line.sort(key=sequence)
        position = line.index(own)
        if position == 0:
            node.first = True
            return Grant(node.token, session.valid_until(session.confirmed_at(node.session)))
        before = GetData(f"{folder}/{line[position - 1]}", node.hear if queue else None)
        # Who holds it matters only to one who gives up, and a waiter asks again before that.
        named = position - 1 if queue and is_new else 0
        head = [GetData(f"{folder}/{line[0]}", None)] if named < position - 1 else []
        retry_in = session.granted / 5
        # Set before the watch is, so that its event cannot be overwritten.
        node.watching = placeholder = Busy("", "", retry_in)
        replies = session.ask(*head, before)
        if any(isinstance(reply, NoNodeError) for reply in replies):
            return _LOOK_AGAIN
        busy = Busy(claim_id(line[named]), replies[0][0], retry_in, position - 1)
        if node.watching is placeholder and not named:
            node.watching = busy
        return busy

    def renew(self, claims: Sequence[Claim], timeout: float) -> dict[str, float]:
        session, renewed = self._session, {}
        # At most half of a whole lease, so that there is time left to move to another host.
        limit = min(timeout, session.granted / 3)
        for batch in batches(() if session.closed else claims):
            nodes = [claim.state for claim in batch if isinstance(claim.state, _Node)]
            while nodes:
                sent = monotonic()
                checks, revoked = session.ask_to_renew(
                    _check(nodes), GetChildren(self._tree.revoked, None), timeout=limit
                )
                gone = [i for i, check in enumerate(checks) if isinstance(check, NoNodeError)]
                nodes = [
                    n for i, n in enumerate(nodes) if i not in gone and n.session == session.id
                ]
                if not gone:
                    for node in nodes:
                        session.confirm(node.session, sent)
                        if node.claim.id not in listed(revoked):
                            renewed[node.claim.id] = session.valid_until(sent)
                    break
        return renewed

    def holds(self, claim: Claim) -> bool:
        node = claim.state
        if not isinstance(node, _Node) or not node.first:
            return False
        marker = Exists(f"{self._tree.revoked}/{claim.id}", None)
        return self._session.ask(_check([node]), marker) == [[True], None]

    def release(self, claim: Claim) -> None:
        self._last_asked.pop(claim, None)
        if self._session.closed:  # its nodes went with it
            return
        node = claim.state
        if not isinstance(node, _Node):
            if node is _IN_DOUBT or not claim.label:
                self._delete_by_id(claim)
        elif node.first:
            # The change tells the next in line that the lock is its own, with no need to look.
            self._session.ask(Transaction([SetData(node.path, b"", -1), Delete(node.path, -1)]))
        else:
            self._session.ask(Delete(node.path, -1))
        self._session.unreserve(claim)

    def abandon(self, claim: Claim) -> None:
        # A node lasts as long as the session, which other locks keep alive.
        if claim.state is not None:
            self._orphans[claim] = None
            self._sweeper.start()
        else:
            self._session.unreserve(claim)

    def revoke(self, name: str, claim_id: str) -> bool:
        if not any(state.claim_id == claim_id for state in self.inspect(name)):
            return False
        paths = self._tree.find(self._tree.folder(name), claim_id)
        for path in paths:
            # Not a change to the node itself, which would read as a release.
            self._tree.make(f"{self._tree.revoked}/{claim_id}", self._tree.acl(), path.encode())
        return bool(paths)

    def inspect(self, name: str | None = None) -> list[LockState]:
        return self._tree.inspect(name)

    def prune(self) -> Iterator[int]:
        return self._tree.prune()

    def close(self) -> None:
        self._orphans.clear()
        self._last_asked.clear()
        self._session.close()

    def _delete_by_id(self, claim: Claim) -> None:
        with suppress(Denied):  # then the create was denied too
            for path in self._tree.find(self._tree.folder(claim.name), claim.id):
                self._session.ask(Delete(path, -1))

    def _sweep(self) -> None:
        with self._mutex:
            for claim in self._last_asked.copy():
                if isinstance(claim.state, _Node) and self._has_stalled(claim):
                    self._last_asked.pop(claim, None)
                    orphan = replace(claim)
                    self._session.unreserve(claim, heir=orphan)
                    self._orphans[orphan] = None
                    claim.state = _IN_DOUBT
        with suppress(LockUnavailable):
            for claim in self._orphans.copy():
                self.release(claim)
                self._orphans.pop(claim, None)
            for claim in self._last_asked.copy():
                with self._deleting:
                    if self._has_stalled(claim) and not isinstance(claim.state, _Node):
                        if claim.state is _IN_DOUBT:
                            self._delete_by_id(claim)
                        self._last_asked.pop(claim, None)
        time.sleep(0.25)

    def _has_stalled(self, claim: Claim) -> bool:
        """A waiter whose event loop has stopped would keep its place as long as the session."""
        return monotonic() > self._last_asked.get(claim, math.inf) + self._session.granted


def _check(nodes: Sequence[_Node]) -> Any:
    """A write that changes nothing. A read could be answered by a server that is cut off."""
    return Transaction([CheckVersion(node.path, -1) for node in nodes])
