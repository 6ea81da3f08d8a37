"""`once_per` and `min_interval`: whether it is this call's turn to start."""

from datetime import datetime, timedelta

from django.db.models import Max
from django.utils import timezone

from django_distlock import conf
from django_distlock.db import orm
from django_distlock.jobs import ledger, run_rows
from django_distlock.jobs.outcomes import Skip
from django_distlock.jobs.record import Record
from django_distlock.jobs.spec import JobSpec
from django_distlock.models import Run
from django_distlock.utils.text import digest

_MOST_AHEAD = timedelta(minutes=5)


class Turn:
    """Each method raises Skip if it is not."""

    def __init__(self, spec: JobSpec, record: Record) -> None:
        self._spec, self._record, self._run = spec, record, record.run
        self._tick_claim: str | None = None
        self._keep_until: datetime | None = None

    def find_tick(self, fired_at: datetime) -> None:
        spec, run, now = self._spec, self._run, ledger.now()
        assert spec.once_per
        retention = timedelta(seconds=conf.retention())
        when = f"It fired at {fired_at:%Y-%m-%d %H:%M:%S} UTC"
        if fired_at > now + _MOST_AHEAD:
            raise Skip(f"{when}, more than five minutes ahead of the ledger's clock.")
        if fired_at < now - retention:
            raise Skip(f"{when}, longer ago than the ledger's retention.")
        tick = spec.once_per.tick_at(fired_at, timezone.get_default_timezone())
        run.tick = orm.stored(tick.start)
        self._tick_claim = digest(spec.name, run.key, tick.start.isoformat())
        # A trigger from the tick's last moment is let in for one more retention.
        self._keep_until = tick.end + retention
        if spec.on_busy != "raise" and spec.terms.wait == 0:
            # Most copies of a tick end here, and so never stand in the next tick's way.
            rival = ledger.run(run_rows.find, "tick_claim", self._tick_claim)
            if rival and not self._is_own_task(rival):
                raise self._taken_by(rival)

    def take(self) -> None:
        """With the lock held: store the run as started, which claims its tick."""
        run, record, now = self._run, self._record, ledger.now()
        run.series = digest(run.job, run.key)
        if first := record.attempts.first:
            run.tick, self._tick_claim = first.tick, None
        if self._spec.min_interval:
            interval = timedelta(seconds=self._spec.min_interval)
            if not first:
                self._check_gap(now, interval)
            self._keep_until = max(self._keep_until or now, now + interval)
        run.status, run.started_at = Run.Status.RUNNING, orm.stored(now)
        run.tick_claim = self._tick_claim
        run.keep_until = self._keep_until and orm.stored(self._keep_until)
        if rival := record.add(locked=True):
            if not (self._is_own_task(rival) and self._tick_claim):
                raise self._taken_by(rival)
            record.read_attempts()  # our own task took the tick while we waited
            if not record.attempts.first:
                raise self._taken_by(rival)
            self.take()

    def _check_gap(self, now: datetime, interval: timedelta) -> None:
        last = ledger.runs(
            lambda rows: rows.filter(series=self._run.series).aggregate(at=Max("started_at"))["at"]
        )
        if last and now < orm.loaded(last) + interval:
            raise Skip(f"It last started at {last}, less than min_interval ({interval}) ago.")

    def _is_own_task(self, rival: run_rows.Rival) -> bool:
        return bool(rival.task_id) and rival.task_id == self._run.task_id

    def _taken_by(self, rival: run_rows.Rival) -> Skip:
        return Skip(f"The tick {self._run.tick} was taken by {rival.node} (pid {rival.pid}).")
