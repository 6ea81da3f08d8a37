import math

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from django_distlock.backends.redlock.protocol import Quorum
from tests.fallback.simulation import LATENCY, LEASE, TwoHolders, World
from tests.fallback.test_model import a_while, explore, who

from .simulation import Process, Server

kinds = st.tuples(st.sampled_from([LEASE / 5, LEASE]), st.sampled_from([1, 0.96, 1.04]))
which = st.integers(0, 2)
delays = st.sampled_from([LATENCY, 0.4, 3, LEASE * 1.5, math.inf])


class TokenFell(AssertionError):
    pass


class Cluster(RuleBasedStateMachine):
    def __init__(self, server_class=Server, **classes):
        super().__init__()
        self.world, self.classes = World(), classes
        self.processes = self.world.processes
        self.servers = [server_class(self.world, skew) for skew in (3, 0, -3)]

    @initialize(three=st.lists(kinds, min_size=3, max_size=3))
    def start(self, three):
        for kind in three:
            Process(self.world, self.servers, *kind, **self.classes)
        self.world.run(1)

    @rule(which=which, seconds=a_while)
    def flush(self, which, seconds):
        """Any server at any time, unless that would look just like a first start."""
        server = self.servers[which]
        if any(other.was_used for other in self.servers if other is not server):
            server.flush()
        self.world.run(seconds)

    @rule(who=who, which=which, seconds=a_while)
    def partition(self, who, which, seconds):
        self.delay(who, which, math.inf, math.inf, seconds)

    @rule(who=who, which=which, out=delays, back=delays, seconds=a_while)
    def delay(self, who, which, out, back, seconds):
        link = self.processes[who].links[self.servers[which]]
        link.out, link.back = out, back
        self.world.run(seconds)

    @rule(who=who, steps=st.integers(0, 12), seconds=a_while)
    def pause(self, who, steps, seconds):
        self.processes[who].steps_left = steps
        self.world.run(seconds)

    @rule(who=who, seconds=a_while)
    def heal(self, who, seconds):
        self.processes[who].thaw()
        for link in self.processes[who].links.values():
            link.out = link.back = LATENCY
        self.world.run(seconds)

    @rule(who=who, successor=kinds, seconds=a_while)
    def crash(self, who, successor, seconds):
        self.processes[who].crash()
        Process(self.world, self.servers, *successor, **self.classes)
        self.world.run(seconds)

    @rule(seconds=a_while)
    def release(self, seconds):
        for holder in self.world.holders():
            holder.letting_go = True
        self.world.run(seconds)

    @invariant()
    def tokens_rise(self):  # `World.run` checks after every step that there is one holder
        if self.world.grants != sorted(set(self.world.grants)):
            raise TokenFell(self.world.grants)


class ClusterThatRecovers(Cluster):
    def teardown(self):
        if self.processes:
            for each in range(3):
                self.heal(each, 0)
            self.world.run(LEASE * 5)
            assert len(self.world.holders()) == 1


def test_there_is_one_holder_and_tokens_rise_and_the_quorum_recovers():
    explore(lambda: ClusterThatRecovers(), 200)


class NoWriteBack(Server):
    def write_back(self, token):
        pass


class NoWait(Quorum):
    def has_sat_out(self, state):
        return True


class OnlyExclusion(Cluster):
    tokens_rise = None


def test_the_model_finds_a_missing_write_back():
    with pytest.raises(TokenFell):
        explore(lambda: Cluster(server_class=NoWriteBack), 2000)


def test_the_model_finds_a_missing_wait_of_an_empty_server():
    with pytest.raises(TwoHolders):
        explore(lambda: OnlyExclusion(quorum_class=NoWait), 2000)
