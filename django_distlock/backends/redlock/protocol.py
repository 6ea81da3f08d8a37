"""How a majority of servers grants and renews a lock. docs/redlock.md says why it is safe.

This module sends nothing itself, so a test can run it against servers that it makes up.
"""

import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from typing import TYPE_CHECKING, NamedTuple

from django_distlock.backends.base import Busy, Claim, Grant, RetryLater
from django_distlock.errors import LockUnavailable, Refused
from django_distlock.utils.clock import valid_until

if TYPE_CHECKING:
    from django_distlock.backends.redlock import RedlockBackend
    from django_distlock.backends.redlock.servers import Server, Servers

# The pauses, in seconds, of a claim that keeps some votes while its rivals give theirs back.
_BACK_OFF = [0.001 * 2**step for step in range(8)]
_REJOIN_AFTER = 0.05  # for a waiter that has given a vote back, and with it its place there
_RELEASE_GRACE = 0.005  # for the last servers, since the process may be about to exit


class ServerState(NamedTuple):
    """lua/redlock_state.lua describes these."""

    counter: int
    empty_since: int = 0  # 0 if the server has a vote
    empty_for: float = 0
    was_used: bool = False
    founders: tuple[int, ...] = ()
    run_id: str = ""

    @property
    def has_vote(self) -> bool:
        return not self.empty_since


class Vote(NamedTuple):
    state: ServerState
    rival: Busy | None = None
    rival_is_confirmed: bool = False  # as opposed to one that is still collecting votes

    @property
    def is_yes(self) -> bool:
        return self.state.has_vote and not self.rival


class Renewal(Enum):
    """One server's answer to the renewal of one claim."""

    KEPT = "kept"
    PUT_BACK = "put back"
    TAKEN = "taken"
    REVOKED = "revoked"


class RedlockClaim(Claim):
    """A claim with the same id on each server. It holds the lock if a majority confirms it."""

    backend: "RedlockBackend"

    def __post_init__(self) -> None:
        self._quorum, self._servers = self.backend.quorum, self.backend.quorum.servers
        if self.lease > self._quorum.lease:
            raise ValueError(
                f"Lock {self.name!r} has lease={self.lease:g}, but Redlock allows at most the "
                f"alias's LEASE ({self._quorum.lease:g} s): a server that has lost its data sits "
                "out for just that long. Raise LEASE, or leave out lease."
            )
        self.ticket = 0  # its place in the queue, which is the same on every server
        self.token, self.granted_at, self.until = 0, 0.0, 0.0
        self.is_released = False

    def poll(self, *, queue: bool) -> Grant | Busy | RetryLater:
        self._quorum.admit_empty_servers()
        joins = queue and self.ticket > 0
        answer = self._campaign(joins)
        if isinstance(answer, RetryLater) and self._quorum.admit_empty_servers():
            answer = self._campaign(joins)
        if isinstance(answer, Busy) and queue and not joins:  # that round gave it a ticket
            answer = self._campaign(joins=True)
        if isinstance(answer, Grant):
            self._servers.stop_listening(self)
        return answer

    def holds(self) -> bool:
        verdict = self._quorum.renew([self], self._servers.timeout)[0]
        if verdict is None:
            raise LockUnavailable(f"Too few Redlock servers can confirm the lock {self.name!r}.")
        return verdict

    def release(self) -> None:
        self.abandon()
        self._servers.ask(lambda server: server.release(self.name, self.id), grace=_RELEASE_GRACE)

    def abandon(self) -> None:
        self.is_released = True
        self._servers.stop_listening(self)

    def _campaign(self, joins: bool) -> Grant | Busy | RetryLater:
        """Collect votes. If they are split, the lowest id keeps its own, and the rest back off."""
        if joins:
            self._servers.listen(self)
        for pause in _BACK_OFF:
            sent = self._servers.clock()
            votes = self._quorum.vote(self, joins)
            self.ticket = self.ticket or max(vote.state.counter for vote in votes.values())
            yes = {server: vote for server, vote in votes.items() if vote.is_yes}
            if len(yes) >= self._servers.majority:
                if grant := self._confirm(yes, sent):
                    return grant
            elif not (yes and self._should_keep_votes(list(votes.values()), joins)):
                break
            self._servers.sleep(pause * random.uniform(0.5, 1))
        self._servers.give_votes_back(self)
        rivals = [vote for vote in votes.values() if vote.rival]
        if rivals and (busy := max(rivals, key=lambda vote: vote.rival_is_confirmed).rival):
            is_split = yes and not any(vote.rival_is_confirmed for vote in rivals)
            return busy._replace(retry_in=min(busy.retry_in, _REJOIN_AFTER)) if is_split else busy
        return self._quorum.why_no_majority([vote.state for vote in votes.values()])

    def _should_keep_votes(self, votes: Sequence[Vote], joins: bool) -> bool:
        if any(vote.rival_is_confirmed for vote in votes):
            return joins  # the holder's release may have reached only some servers so far
        contenders = Counter(vote.rival.claim_id for vote in votes if vote.rival)
        is_decided = max(contenders.values(), default=0) >= self._servers.majority
        return bool(contenders) and not is_decided and self.id < min(contenders)

    def _confirm(self, yes: Mapping["Server", Vote], sent: float) -> Grant | None:
        """Write the token back. It also proves that a majority had the claim at one moment."""
        token = max(vote.state.counter for vote in yes.values())
        if not self._quorum.write_back(self, token, set(yes)):
            return None
        self.token, self.granted_at, self.until = token, sent, valid_until(sent, self.lease)
        return Grant(token, self.until)


class Quorum:
    """The rounds of requests, and what their replies add up to."""

    def __init__(self, servers: "Servers", lease: float) -> None:
        self.servers, self.lease = servers, lease
        self._empty: dict[Server, ServerState] = {}  # those that `admit_empty_servers` must see to

    def vote(self, claim: RedlockClaim, joins: bool) -> dict["Server", Vote]:
        def ask(server: "Server") -> Vote:
            vote = server.vote(claim, joins)
            state = vote.state
            # Noted here, since a slow server's reply comes after the round has been decided.
            if not state.has_vote and (not state.was_used or self.has_sat_out(state)):
                self._empty[server] = state
            return vote

        def is_decided(votes: Mapping["Server", Vote]) -> bool:
            yes = sum(vote.is_yes for vote in votes.values())
            busy = sum(bool(vote.rival) for vote in votes.values())
            return max(yes, busy) >= self.servers.majority

        return self.servers.ask(ask, is_decided, counts=lambda vote: vote.state.has_vote)

    def write_back(self, claim: RedlockClaim, token: int, voters: set["Server"]) -> bool:
        def is_confirmed(replies: Mapping["Server", bool]) -> bool:
            return sum(replies.get(server, False) for server in voters) >= self.servers.majority

        return is_confirmed(self.servers.ask(lambda s: s.confirm(claim, token), is_confirmed))

    def renew(self, claims: Sequence[RedlockClaim], timeout: float) -> list[bool | None]:
        """For each claim: True if it is renewed, False if it is lost, and None if nobody knows."""

        def verdicts(replies: Mapping["Server", Mapping[str, Renewal]]) -> list[bool | None]:
            return [self._verdict([each.get(c.id) for each in replies.values()]) for c in claims]

        def ask(server: "Server") -> Mapping[str, Renewal]:
            # Read at the last moment, or this could put a claim back after its release.
            return server.renew([claim for claim in claims if not claim.is_released], timeout)

        sent = self.servers.clock()
        found = verdicts(self.servers.ask(ask, lambda r: None not in verdicts(r), timeout=timeout))
        for position, claim in enumerate(claims):
            if self.servers.clock() >= claim.until:  # another holder may have come and gone
                found[position] = False
            elif found[position]:
                claim.until = max(claim.until, valid_until(sent, claim.lease))
        return found

    def _verdict(self, answers: Sequence[Renewal | None]) -> bool | None:
        count, total, majority = Counter(answers), len(self.servers.all), self.servers.majority
        if count[Renewal.REVOKED] or count[None] or count[Renewal.TAKEN] > total - majority:
            return False
        if not count[Renewal.KEPT]:
            return False if len(answers) == total else None
        return True if count[Renewal.KEPT] + count[Renewal.PUT_BACK] >= majority else None

    def admit_empty_servers(self) -> bool:
        """Give the vote to those that may have it again. Return whether to ask for votes again."""
        empty, self._empty = self._empty, {}
        if not empty:
            return False
        states = self.states()
        # Read after their wait, from a majority that has kept its data if there is one.
        counter = max(state.counter for state in states.values())
        was_used = any(state.has_vote or state.was_used for state in states.values())
        founders = {since for state in states.values() for since in state.founders}
        if not was_used and len(states) == len(self.servers.all):  # a first start
            founders = {state.empty_since for state in states.values()}
            empty = states
        admitted = set()
        for server, state in empty.items():
            if state.empty_since in founders or self.has_sat_out(state):
                admitted.add(server)
                self.servers.tell(server, _admit(state.empty_since, counter, founders))
            elif was_used:  # so that servers that are emptied in turn do not pass for a first start
                self.servers.tell(server, _admit(state.empty_since, None, founders))
        voters = admitted | {server for server, state in states.items() if state.has_vote}
        return len(voters) >= self.servers.majority

    def states(self) -> dict["Server", ServerState]:
        def is_enough(states: Mapping["Server", ServerState]) -> bool:
            return sum(state.has_vote for state in states.values()) >= self.servers.majority

        states = self.servers.ask(lambda s: s.state(), is_enough, counts=lambda s: s.has_vote)
        check_distinct(states)
        return states

    def why_no_majority(self, states: Sequence[ServerState]) -> RetryLater:
        waits = [self.lease - state.empty_for for state in states if not state.has_vote]
        reason = f"No majority of the {len(self.servers.all)} Redlock servers could vote."
        if waits:
            left = max(min(waits), 0)
            reason += f" {len(waits)} lost their data, and the first votes again in {left:.1f} s."
        return RetryLater(reason, max(min([*waits, 1]), _REJOIN_AFTER))

    def has_sat_out(self, state: ServerState) -> bool:
        """Whether every lease that the server has forgotten has run out."""
        return state.empty_for >= self.lease


def check_distinct(states: Mapping["Server", ServerState]) -> None:
    """Raise Refused if two URLs lead to one server, which would then have two votes."""
    seen: dict[str, Server] = {}
    for server, state in states.items():
        if state.run_id and (first := seen.setdefault(state.run_id, server)) is not server:
            raise Refused(f"{first} and {server} are the same Redis server.")


def _admit(since: int, counter: int | None, founders: set[int]) -> Callable[["Server"], object]:
    return lambda server: server.admit(since, counter, founders)
