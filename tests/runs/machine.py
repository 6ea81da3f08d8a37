"""A seeded state machine over a `World`: its rules are the faults, and its checks the promises."""

import random
from collections import Counter
from contextlib import closing

import pytest
from django.db import connection
from django.db.models import F

from django_distlock.models import Call, Heartbeat, Job, Run
from django_distlock.runs import ledger

from .world import LEASE, TICK, World

_RULES = 20  # in one history, before the calm


class Broken(AssertionError):
    """A promise. The message ends with all that happened."""


def explore(seed, retries=0):
    """Play one history. Return a count of what it met, or raise Broken."""
    for model in (Call, Run, Heartbeat, Job):
        model.objects.all().delete()
    with pytest.MonkeyPatch.context() as patch:
        world = World(random.Random(seed), patch.setattr, retries)
        with connection.execute_wrapper(world.execute), closing(world):
            return Machine(world, seed).play()


class Machine:
    def __init__(self, world, seed):
        self.world, self.dice, self.seed = world, world.dice, seed
        self.calls, self.heard, self.changes = {}, set(), 0
        self.retries = {}  # by call: its failures, and the last one's due time and number
        self.handed_over = set()  # the numbers of the runs whose hand-over their call accepted

    def play(self):
        world, dice = self.world, self.dice
        if not world.has_broker or dice.random() < 0.4:
            world.fire("a")
            world.sweep()
        else:
            world.send("a")
        faults = [self.copy, self.rival, self.kill, self.forget_lock, self.lose_lease, self.outage]
        # Each history leaves out some faults, so that the others go deeper.
        weights = {fault: dice.choice([0, 1, 2]) for fault in faults}
        weights |= {self.work: 10, self.deliver: 4, self.sweep: 3, self.wait: 2}
        weights |= {self.freeze: 2, self.thaw: 2, self.strike_at_a_write: dice.choice([3, 10, 30])}
        weights[self.release] = dice.choice([0, 0, 3])
        weights[self.overtake] = dice.choice([3, 30])
        for _ in range(_RULES):
            dice.choices(list(weights), list(weights.values()))[0]()
            if not (world.queue or self._left_over()):
                break
        self.calm_down()
        self.check_the_end()
        met = Counter(Run.objects.values_list("status", flat=True))
        met.update(Call.objects.values_list("state", flat=True))
        met["recovered"] = sum(row.number > 1 for row in world.bodies)
        met["handed over"] = len(self.handed_over)
        met["raised again"] = Call.objects.filter(failures__gt=1).count()
        met["retried and recovered"] = Call.objects.filter(
            failures__gt=0, number__gt=F("failures") + F("free") + F("handed_over") + 1
        ).count()
        return +met

    # Rules

    def work(self, thread=None):
        if thread := thread or self._any(self.world.awake()):
            self._advance(thread, self.dice.choice([1, 1, 2, 3, 5, 8, 20]))

    def deliver(self):
        if queue := self.world.queue:
            self.work(self.world.deliver(queue.pop(self.dice.randrange(len(queue)))))

    def sweep(self):
        self._advance(self.world.sweep(), self.dice.choice([3, 4, 5, 6, 8, 10, 30, 30, 30]))

    def copy(self):
        if worker := self._any([each for each in self.world.processes if each.message]):
            self.world.queue.append(worker.message)

    def rival(self):
        """Another call for the same tick."""
        if self.world.has_broker:
            self.world.send("b")
        else:
            self.world.fire("b")

    def strike_at_a_write(self):
        """The other rules seldom hit the gap between two writes, and have it noticed."""
        if thread := self._run_to_a_write():
            strikes = [self.freeze, self.freeze, self.kill, self.lose_lease, self.outage]
            self.dice.choice(strikes)(thread)
            self._advance(self.world.sweep(), self.dice.choice([0, 4, 5, 6, 7, 8, 40, 40, 40, 40]))

    def overtake(self):
        """A process wakes while its successor is under way."""
        if not (thread := self._run_to_a_write()):
            return
        thread.process.is_frozen = True
        self.wait(LEASE + 1)
        self._advance(self.world.sweep(), self.dice.choice([5, 6, 7, 40, 40, 40, 40]))
        self._run_to_a_write()
        thread.process.is_frozen = False
        self._advance(thread, self.dice.choice([1, 2, 4, 20, 20]))

    def _run_to_a_write(self):
        """Return a worker or a child that has just written, or is in its body."""
        world, dice = self.world, self.dice
        if not (world.queue or self._callers()):
            self._advance(world.sweep(), 40)
        if world.queue:
            world.deliver(world.queue.pop(0))
        if not (thread := self._any(self._callers()[-1:])):
            return None
        bodies = len(world.bodies)
        while thread in world.awake() and len(world.bodies) == bodies:
            changes = self.changes
            self._advance(thread, 1)
            if self.changes > changes and dice.random() < 0.2:
                break
        if dice.random() < 0.3:  # on into its end
            self._advance(thread, dice.randint(3, 5))
        return thread if thread in world.awake() else None

    def _callers(self):
        return [each for each in self.world.awake() if each.is_caller]

    def freeze(self, thread=None):
        if thread := thread or self._any(self.world.awake()):
            thread.process.is_frozen = True
            if self.dice.random() < 0.7:
                self.wait()

    def thaw(self):
        if process := self._any([each for each in self.world.processes if each.is_frozen]):
            process.is_frozen = False

    def kill(self, thread=None):
        if thread := thread or self._any(self.world.awake()):
            world, process = self.world, thread.process
            process.is_dead = True
            world.note(f"{process.name} dies")
            if process.message and world.acks_late:
                world.queue.append(process.message)
            if process.held and self.dice.random() < 0.5:
                self.work(world.reap(process))
            elif self.dice.random() < 0.7:
                self.wait()

    def forget_lock(self):
        """Its holder does not notice."""
        self.world.note("the lock server forgets")
        self.world.locks.queues.clear()

    def lose_lease(self, thread=None):
        if thread := thread or self._any(self.world.awake()):
            self.world.expire(thread.process)

    def release(self):
        """An operator forces it."""
        if thread := self._run_to_a_write():
            self._advance(self.world.release(thread.process), 20)

    def outage(self, thread=None):
        self.world.outage = None if self.world.outage else self.dice.choice(["down", "read-only"])
        self.world.note(f"outage: {self.world.outage}")

    def wait(self, seconds=None):
        world = self.world
        seconds = seconds or self.dice.choices([1, LEASE + 1, TICK], [3, 12, 1])[0]
        world.now += seconds
        for process in world.processes:
            if process.is_dead or process.is_frozen:
                if seconds > LEASE and process.held and self.dice.random() < 0.3:
                    process.held.claim.release()  # and it wakes without noticing
                elif seconds > LEASE:
                    world.expire(process)
            elif process.pulse:
                process.pulse.beat()
        if world.outage and self.dice.random() < 0.5:
            self.outage()

    def calm_down(self):
        """With the faults over, every call must end by itself."""
        world = self.world
        world.note("the calm begins")
        world.outage, world.lost_replies = None, 0
        for process in world.processes:
            process.is_frozen = False
        for _ in range(12):
            self.wait(LEASE + 1)
            self._finish()
            world.sweep()
            self._finish()
            for _ in range(len(world.queue)):
                world.deliver(world.queue.pop(0))
                self._finish()
            if not (world.queue or self._left_over()):
                return
            if not world.queue and all(thread.process.is_dead for thread in world.threads):
                world.now += 10 * TICK  # a message that was lost too often waits for its expiry

    def _finish(self):
        while thread := self._any(self.world.awake()):
            self._advance(thread, self.dice.choice([1, 3, 30]))

    def _any(self, choices):
        return self.dice.choice(choices) if choices else None

    def _advance(self, thread, statements):
        for _ in range(statements):
            if thread.dead or thread.wakes_at > self.world.now:
                return
            thread.switch()
            self.check()

    # Promises

    def require(self, is_kept, promise):
        if not is_kept:
            world = self.world
            names = ("task_id", "retries", "number", "status", "tick_claim", "found_dead")
            setting = f"seed {self.seed}: recover={world.spec.recover}, atomic={world.spec.atomic}"
            setting += f", retries={world.spec.retries}"
            runs = map(str, Run.objects.values_list(*names))
            raise Broken("\n".join([promise, setting, *world.trace, *runs]))

    def check(self):
        world, sqlite = self.world, connection.connection
        self.require(len(world.commits) <= 1, "two commits")
        self.require(len({row.task_id for row in world.bodies}) <= 1, "two calls had one tick")
        starts = Counter(row.call_id for row in world.bodies if row.number not in self.handed_over)
        budget = 1 + world.spec.recover + world.spec.retries
        self.require(max(starts.values(), default=0) <= budget, "over budget")
        self.require(len(set(world.outcomes)) == len(world.outcomes), "two outcomes")
        if self.changes != sqlite.total_changes:
            self.changes = sqlite.total_changes
            self._check_steps(sqlite)
        self.heard = set(world.outcomes)

    def _check_steps(self, sqlite):
        columns = "id, task_id, retries, state, number, free, ended, outcome, handed_over, reason"
        for pk, task_id, retries, *now, reason in sqlite.execute(
            f"SELECT {columns} FROM {Call._meta.db_table}"
        ).fetchall():
            before, self.calls[pk] = self.calls.get(pk, ["waiting", 0, 0, 0, "", 0]), now
            if now == before:
                continue
            self.world.note(f"    call {task_id}, retry {retries}: {now}")
            self.require(now[1] >= before[1], "a number fell")
            self.require(now[3] in (before[3], now[1]), "a replaced run ended its call")
            if before[0] not in ("waiting", "running"):
                self.require((before[0], now[0]) == ("failing", "failed"), "an ended call moved")
            if now[0] == "running":
                self.require(task_id not in self.heard, "a start after the outcome")
            self._check_hand_over(task_id, before, now, reason)
        waits = f"SELECT id, failures, state, due_at, number FROM {Call._meta.db_table}"
        for row in sqlite.execute(waits).fetchall():
            self._check_retry(*row)
        claims = f"SELECT 1 FROM {Run._meta.db_table} WHERE tick_claim IS NOT NULL"
        has_tick = sqlite.execute(claims).fetchall()
        self.require(has_tick or not self.world.bodies, "a tick was freed after a run began")

    def _check_retry(self, pk, failures, state, due_at, number):
        before, not_before, failed = self.retries.get(pk, (0, 0, 0))
        self.require(before <= failures <= self.world.spec.retries, "a retry was miscounted")
        if failures > before:
            self.retries[pk] = failures, due_at, number
        elif state == "running" and number == failed + 1:  # a withdrawal may shorten the wait
            self.require(ledger.now_in_micros() >= not_before, "a retry did not wait")

    def _check_hand_over(self, task_id, before, now, reason):
        state, number, free, ended, _, count = now
        stops = [(row.task_id, row.number) for row in self.world.interrupted]
        is_handed_over = ended != before[3] and (task_id, ended) in stops
        self.require(count == before[5] + is_handed_over, "a hand-over was miscounted")
        if is_handed_over:
            self.handed_over.add(ended)
            self.require(state == "waiting", "a hand-over ended its call")
        if state == "failing" and "used up" in reason and not self.world.has_broker:
            spent = number - free - count
            self.require(spent > self.world.spec.recover, "a hand-over used up recover")

    def _left_over(self):
        sql = f"""SELECT state FROM {Call._meta.db_table}
            WHERE state IN ('running', 'failing') OR due_at IS NOT NULL
            UNION ALL SELECT status FROM {Run._meta.db_table} WHERE running_under IS NOT NULL"""
        alive = [each.process.name for each in self.world.threads if not each.process.is_dead]
        return alive + connection.connection.execute(sql).fetchall()

    def check_the_end(self):
        world = self.world
        self.require(not (world.queue or self._left_over()), "something never ends")
        runs = {run.nonce: run for run in Run.objects.all()}
        for row in world.bodies:
            self.require(row.nonce in runs and runs[row.nonce].began, "a run left no record")
        if world.spec.atomic:
            succeeded = [nonce for nonce, run in runs.items() if run.status == "succeeded"]
            self.require(succeeded == world.commits, "a success is not a commit")
        if any(process.is_dead for process in world.processes):
            return
        for row in world.interrupted:
            goes_on = Call.objects.get(pk=row.call_id).number > row.number
            self.require(goes_on or runs[row.nonce].status != "retried", "a hand-over led nowhere")
        for row in world.bodies:
            self.require(runs[row.nonce].status == row.status, "a guess outlived a real end")
        # With no `recover`, a run that is taken for dead ends its call, and nobody tells Celery.
        is_owed = world.spec.recover or (
            world.spec.retries and not Call.objects.filter(state="failed")
        )
        if world.bodies and world.has_broker and is_owed:
            self.require(world.bodies[0].task_id in world.outcomes, "no outcome")
