"""One run on one set-up: load, faults, a calm, and then the verdict."""

import random
import signal
import time
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

from django.core.management import call_command
from django.db import connection

from django_distlock import LockError
from django_distlock.backends import get_backend
from django_distlock.models import Event, LockRow, Run, Waiter
from django_distlock.utils.clock import monotonic
from tests.support.app.models import Counter
from tests.support.database_faults import watching_sessions
from tests.support.stores import use_settings
from tests.support.waiting import wait_until

from . import actors, faults
from .actors import LEASE
from .checker import Verdict, failed_then_killed
from .cluster import start_members
from .history import History
from .setups import Setup

# An idle process's own threads and sockets, the package's, and those of a ZooKeeper client.
_MOST_THREADS, _MOST_SOCKETS = 10, 24


def run(name, folder, broker, options):
    history = History(folder / "history.jsonl")
    history.note("begun", setup=name, seed=options.seed)
    with Setup(name, folder, broker) as setup, history.noting_stalls():
        setup.start()
        setup.enter_context(use_settings(setup.settings()))
        call_command("migrate", run_syncdb=True, verbosity=0)
        if setup.database:
            setup.enter_context(watching_sessions(setup.database, partial(_note_sessions, history)))
        members = start_members(setup, options.sabotage, options.seed)
        wait_until(lambda: Counter.objects.filter(name__startswith="tick").exists(), 90)
        connection.close()
        problems = []
        if options.soak:
            problems += _soak(members, options.soak * 60, name)
        else:
            if setup.has_fallback:
                faults.switch_behind_a_holder(*members[:2])
            known = faults.all_faults(setup, members, history)
            chosen = [fault for fault in known if options.only in fault.kind]
            if options.without:
                chosen = [fault for fault in chosen if options.without not in fault.kind]
            plan = faults.schedule(chosen, random.Random(f"{options.seed} {name}"), options.faults)
            faults.inflict(plan, history, monotonic() + options.seconds)
        problems += _calm_down(setup, members, history)
        rows = dict(Counter.objects.values_list("name", "value"))
        (folder / "runs.txt").write_text("\n".join(map(str, Run.objects.order_by("pk").values())))
        verdict = Verdict(history.read(), rows, _runs(), shared_file=not setup.database)
        verdict.counts["switches"] = Event.objects.count()
        verdict.violations += problems
        return verdict


def _note_sessions(history, sessions):
    ours = sum(session.name.startswith("django_distlock") for session in sessions)
    running = sum(bool(session.running) for session in sessions)
    history.note("sessions", count=len(sessions), ours=ours, running=running)


def _runs():
    """The ledger's rows. `began` is on the history's clock."""
    columns = ("job", "node", "pid", "task_id", "status", "claim", "tick_claim", "started_at")
    offset = monotonic() - time.time()
    return [
        SimpleNamespace(began=row.pop("started_at").timestamp() + offset, **row)
        for row in Run.objects.order_by("started_at", "pk").values(*columns)
    ]


def _calm_down(setup, members, history):
    """With the faults over, everything must end by itself and leave nothing behind."""
    sellers, workers, beats = (
        [m for m in members if m.role == role] for role in ("seller", "worker", "beat")
    )

    def unless(condition, problem, timeout=15 * LEASE):
        try:
            wait_until(condition, timeout)
        except AssertionError:
            yield problem() if callable(problem) else problem

    def held():
        with suppress(LockError):
            return get_backend().inspect()
        return "no answer"

    def every_tick_is_done():
        done = {
            name.split()[1]
            for name in Counter.objects.filter(name__startswith="tick ").values_list(
                "name", flat=True
            )
        }
        events = history.read()
        return {sent.task for sent in events["sent"]} <= done | failed_then_killed(events, _runs())

    def leaks(members):
        for member in members:
            yield from unless(
                lambda m=member: _is_lean(m.ask(actors.usage)),
                lambda m=member: f"a leak in {m.name}: {m.ask(actors.usage)}",
            )

    calm = monotonic()

    for member in members:
        if member.running.done():
            yield f"a process stopped: {member.name}, with {member.running.exception()!r}"
    for seller in sellers:
        seller.ask(actors.stop)
    for seller in sellers:
        yield from unless(seller.running.done, lambda s=seller: _where_it_hangs(s))
    if setup.has_fallback:
        yield from unless(lambda: get_backend().mode()[0] % 2 == 0, "it stayed on the fallback")
    holds = [seller.node.start(actors.hold_for, seller.name, 1.5 * LEASE) for seller in sellers]
    for hold in holds:
        if hold.exception() or not hold.result():
            yield f"a lease was lost with no fault: {hold.exception() or 'it was not renewed'}"
    yield from unless(lambda: history.read()["sent"][-1].at > calm, "the beats stopped sending")
    for beat in beats:
        yield from unless(
            lambda b=beat: b.ask(actors.woke_since, calm), lambda b=beat: _where_it_hangs(b)
        )
    yield from leaks(beats)
    for beat in beats:
        beat.node.kill()
    with suppress(AssertionError):  # the checker names them
        wait_until(every_tick_is_done, 45 * LEASE)
    yield from unless(lambda: not held(), lambda: f"a lock is stuck: {held()}")
    yield from leaks([*sellers, *workers])
    # The next holder of a key records its predecessor's crash.
    for job in actors.JOBS:
        sellers[0].node.call(actors.run_once_more, job)
    running = Run.objects.filter(status="running")
    yield from unless(lambda: not running.exists(), lambda: f"a run is left running: {running}")
    yield from unless(lambda: not setup.leftovers(), lambda: f"leftovers: {setup.leftovers()}")
    yield from unless(lambda: _prunes_clean(setup), "rows or paths are left after a prune")


def _where_it_hangs(member):
    member.node.signal(signal.SIGUSR2)
    return f"a process hangs: {member.name}, whose log has its stacks"


def _is_lean(usage):
    return len(usage["threads"]) <= _MOST_THREADS and usage["sockets"] <= _MOST_SOCKETS


def _prunes_clean(setup):
    sum(get_backend().prune())
    return not (LockRow.objects.exists() or Waiter.objects.exists() or setup.lock_paths())


def _soak(members, seconds, name):
    """Compare the peaks of the second tenth of the time with those of the last."""
    tenths = []
    for _ in range(10):
        samples, end = [], monotonic() + seconds / 10
        while monotonic() < end:
            time.sleep(min(seconds / 50, 5))
            usages = [member.ask(actors.usage) for member in members]
            samples.append(
                [
                    sum(len(u[k]) if k == "threads" else u[k] for u in usages)
                    for k in ("megabytes", "threads", "sockets")
                ]
            )
        tenths.append([max(column) for column in zip(*samples, strict=True)])
        print("  {}: {:.0f} MB, {} threads, {} sockets".format(name, *tenths[-1]), flush=True)
    for what, early, late in zip(
        ("memory", "threads", "sockets"), tenths[1], tenths[-1], strict=True
    ):
        if late > early * 1.02 + len(members):
            yield f"a leak: {what} grew from {early:.0f} to {late:.0f}"
