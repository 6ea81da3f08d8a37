"""What `distlock scheduler` and our beats do for declared jobs: fire their schedules, and sweep.

A tick is fired by storing it as a waiting call. So the sweep is the only thing that starts a job.
"""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime

from django.db.models import Q
from django.utils import timezone

from django_distlock import conf
from django_distlock.errors import LockUnavailable
from django_distlock.jobs.registry import DeclaredJob, declared_jobs
from django_distlock.jobs.ticks import MICROSECOND, Tick, from_micros, to_micros
from django_distlock.models import BeatEntry, Job, Kind, SchedulerRow
from django_distlock.runs import calls, deaths, ledger, steps
from django_distlock.scheduler import beat_entries, overdue
from django_distlock.scheduler.loop import Due, Entry, Loop
from django_distlock.scheduler.sweep import Starter, Sweep
from django_distlock.utils.clock import micros, monotonic
from django_distlock.utils.loops import FailureLog, Repeater
from django_distlock.utils.text import digest, local_time, printable
from django_distlock.utils.threads import call_and_close_connections

logger = logging.getLogger("django_distlock")

SWEEP_INTERVAL = 0.5
RETIRE_AFTER = 120.0  # seconds for which no process has declared a schedule


def schedule_id(job: str) -> str:
    """The id of a schedule's `BeatEntry`. It goes by the job's name alone."""
    return digest("job", job, "schedule")


class JobEntry(Entry):
    """A job's `schedule`, as the loop sees it."""

    def __init__(self, job: DeclaredJob) -> None:
        super().__init__(schedule_id(job.spec.name), job.spec.name)
        assert job.spec.once_per
        self._job, self._ticks = job, job.spec.once_per
        self._has_stored_schedule = False
        self._expected: datetime | None = None  # the tick that follows the last one that was fired

    def counts_from(self, now: datetime) -> datetime:
        """If the row was retired while we were cut off, the tick that we awaited is still due."""
        return min(now, from_micros(self.check_at) - MICROSECOND) if self.check_at else now

    def apply_changes(self, row: BeatEntry, now: datetime) -> bool:
        # Only once in each process, or old and new code would overwrite each other in a deploy.
        if row.schedule and (self._has_stored_schedule or row.schedule == str(self._ticks)):
            self._has_stored_schedule = True
            return False
        # A changed schedule waits for its next due time, unless a tick of the old one was missed.
        missed = row.schedule is None or (row.next_due or 0) <= to_micros(now)
        tick = row.tick if missed else max(row.tick, to_micros(now))
        self._has_stored_schedule = beat_entries.compare_and_set(
            row, schedule=str(self._ticks), tick=tick
        )
        return True

    def due(self, row: BeatEntry, now: datetime) -> Due:
        last = from_micros(row.tick)
        tick = self._tick_at(max(now, last))
        return Due(tick.start, ready=True) if tick.start > last else Due(tick.end)

    def delay(self, row: BeatEntry) -> float:
        """No delay. This is the last look at the row before its tick is claimed."""
        self._expected = self._tick_at(from_micros(row.tick)).end
        return 0

    def prepare(self) -> None:
        """The tick is stored in the ledger, which needs no preparation."""

    def send(self, tick: datetime, task_id: str) -> None:
        job, start, end = self._job, to_micros(tick), to_micros(self._tick_at(tick).end)
        values = {"key": job.key, "recover": job.spec.recover, "tick": start, "tick_end": end}
        calls.add(Kind.TICK, job.spec.name, task_id, tick, **values, **steps.due(start, end))
        if self._expected and self._expected < tick:
            message = "%s missed its ticks from %s, since no scheduler fired them. Only %s runs."
            logger.warning(message, printable(self.name), *map(local_time, (self._expected, tick)))
        self._expected = None

    def _tick_at(self, instant: datetime) -> Tick:
        return self._ticks.tick_at(instant, timezone.get_default_timezone())


class JobScheduler:
    """Fires the schedules of a starter's jobs, and starts their waiting calls.

    Args:
        kind: One of `SchedulerRow.Kind`, to show to operators.
    """

    def __init__(self, starter: Starter, kind: str) -> None:
        scheduled = (JobEntry(job) for job in starter.jobs.values() if job.spec.is_scheduled)
        entries: Mapping[str, Entry] = {entry.id: entry for entry in scheduled}
        self._loop, self._fire_at = Loop(lambda: entries), 0.0
        self._sweep, self._failures = Sweep(starter), FailureLog("The scheduler")
        self._row = SchedulerRow(id=os.urandom(16).hex(), kind=kind, jobs=sorted(starter.jobs))
        self._row.node, self._row.pid = conf.node(), os.getpid()
        self._row.prefix = conf.alias_config("default").prefix
        self._heartbeat_at, self._in_touch_since = -float("inf"), monotonic()

    def run_once(self) -> float:
        """Do what is due, and return the seconds to sleep. A failure is logged, not raised."""
        if monotonic() >= self._fire_at:
            delay = 1.0  # after a failure
            with self._failures.logged():
                # Twice, since an entry that was fired asks to be read again at once.
                delay = self._loop.send_due_ticks() or self._loop.send_due_ticks()
            self._fire_at = monotonic() + min(delay, 5)
        with self._failures.logged():
            if monotonic() >= self._heartbeat_at + SchedulerRow.HEARTBEAT:
                self._heartbeat()
            if self._sweep.run_once():
                return 0
        return min(max(self._fire_at - monotonic(), 0), SWEEP_INTERVAL)

    def close(self) -> None:
        """Tell operators at once that this scheduler has stopped."""
        mine = Q(pk=self._row.pk)
        with suppress(LockUnavailable):  # the row then grows stale by itself
            ledger.query(lambda using: SchedulerRow.objects.using(using).filter(mine).delete())

    def _heartbeat(self) -> None:
        now, row = to_micros(ledger.now()), self._row
        row.seen_at = now

        def store(using: str) -> None:
            found = SchedulerRow.objects.using(using)
            if not found.filter(pk=row.pk).update(seen_at=now):
                found.bulk_create([row], ignore_conflicts=True)
                found.filter(seen_at__lt=now - micros(86400)).delete()

        ledger.query(store)
        # Also those that another starter fires: a schedule lives while any process declares it.
        names = [name for name, job in declared_jobs().items() if job.spec.is_scheduled]
        beat_entries.mark_seen(
            list(map(schedule_id, names)), now, now - micros(BeatEntry.HEARTBEAT)
        )
        if monotonic() > self._heartbeat_at + SchedulerRow.ALIVE_FOR:
            self._in_touch_since = monotonic()  # the others may have been cut off as we were
        self._heartbeat_at = monotonic()
        if monotonic() >= self._in_touch_since + RETIRE_AFTER:
            _retire_schedules(now - micros(RETIRE_AFTER))


def _retire_schedules(seen_before: int) -> None:
    """Forget the schedules that no live process declares, so that nothing is expected of them."""

    def retire(using: str) -> list[str]:
        stale = BeatEntry.objects.using(using).filter(
            schedule__isnull=False, seen_at__lt=seen_before
        )
        names = [row.name for row in stale if stale.filter(pk=row.pk).delete()[0]]
        if names:
            Job.objects.using(using).filter(name__in=names).update(once_per="")
        return names

    for name in ledger.query(retire):
        message = "No live scheduler or beat declares the schedule of %s, so it is retired."
        logger.warning(message, printable(name))


@contextmanager
def watch_in_background() -> Iterator[None]:
    """Look for crashes and for overdue work, each on a thread, so that no tick waits for a look."""
    crash_failures = FailureLog("The watch for crashes")
    overdue_failures = FailureLog("The watch for overdue work")
    overdue_watch = overdue.OverdueWatch()

    def look_for_crashes() -> float:
        with crash_failures.logged():
            deaths.look()
        return deaths.INTERVAL

    def look_for_overdue() -> float:
        with overdue_failures.logged():
            call_and_close_connections(overdue_watch.look)
        return overdue.INTERVAL

    with ExitStack() as stack:
        stack.callback(Repeater("crash-watch", look_for_crashes).stop)
        # It sleeps first, so a new scheduler can catch up. It only reads, so no stop awaits it.
        stack.callback(Repeater("overdue-watch", look_for_overdue, overdue.INTERVAL).stop, 0)
        yield
