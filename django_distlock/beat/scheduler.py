"""The beat loop: claim a tick in its shared row, publish it, and clear the claim."""

import logging
import random
from contextlib import suppress
from heapq import heappop, heappush
from typing import Any

from django_distlock import conf

with conf.needs_extra("celery"):
    from celery import beat
    from celery.utils.time import maybe_make_aware

from django_distlock.beat import rows
from django_distlock.beat.messages import stamped
from django_distlock.beat.plan import Plan
from django_distlock.errors import LockUnavailable
from django_distlock.jobs import ledger
from django_distlock.jobs.ticks import UTC, from_micros, to_micros
from django_distlock.models import BeatEntry
from django_distlock.utils.clock import micros
from django_distlock.utils.text import describe

logger = logging.getLogger("django_distlock")

# How long a pending tick is left to its sender: until the next is due, within these bounds.
_LEAST_PATIENCE, _MOST_PATIENCE = micros(0.2), micros(5)
_AFTER_FAILURE = 1.0
_HEARTBEAT = micros(BeatEntry.HEARTBEAT)


class _BrokerDown(Exception):
    pass


class Scheduler(beat.Scheduler):  # type: ignore[misc]
    """Sends each tick of `beat_schedule` once, however many beats run."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._plans: dict[str, Plan] = {}
        self._planned_from: dict[str, Any] = {}
        # The plans that it was made from, and a heap of (when to read the row again, its id).
        self._agenda: tuple[object, list[tuple[int, str]]] = (None, [])
        self._seen_at = 0
        super().__init__(*args, **kwargs)

    def setup_schedule(self) -> None:
        self.merge_inplace(self.app.conf.beat_schedule)
        self.install_default_entries(self.schedule)

    def tick(self, *args: object, **kwargs: object) -> float:
        try:
            return self._send_what_is_due()
        except (LockUnavailable, _BrokerDown) as error:
            logger.warning("Beat is waiting out a failure: %s", error)
        except Exception:
            logger.exception("Beat failed, and will try again.")
        return _AFTER_FAILURE

    def _current_plans(self) -> dict[str, Plan]:
        """By row id. The same dict for as long as the schedule is unchanged."""
        if self.schedule != self._planned_from:
            entries, plans = dict(self.schedule), []
            for entry in entries.values():
                # The entry's own `last_run_at` defaults to this node's clock.
                given = self.app.conf.beat_schedule.get(entry.name, {}).get("last_run_at")
                start = given and maybe_make_aware(given).astimezone(UTC)
                plans.append(Plan(entry, entry.name, start))
            self._planned_from, self._plans = entries, {plan.id: plan for plan in plans}
        return self._plans

    def _send_what_is_due(self) -> float:
        plans, now = self._current_plans(), _now()
        if self._agenda[0] is not plans:
            self._agenda = plans, sorted((plan.look_at, plan.id) for plan in plans.values())
        agenda, due = self._agenda[1], []
        while agenda and agenda[0][0] <= now:
            due.append(plans[heappop(agenda)[1]])
        try:
            self._attend_all(plans, due, now)
        finally:
            for plan in due:
                heappush(agenda, (plan.look_at, plan.id))
        if self._agenda[0] is not plans:
            return 0
        if abs(now - self._seen_at) >= _HEARTBEAT:
            rows.mark_seen(list(plans), now, now - _HEARTBEAT // 2)
            self._seen_at = now
        wake_at = min([self._seen_at + _HEARTBEAT, *(at for at, _ in agenda[:1])])
        return float(min(max(wake_at - _now(), 0) / 1e6, self.max_interval))

    def _attend_all(self, plans: dict[str, Plan], due: list[Plan], now: int) -> None:
        found = rows.read([plan.id for plan in due])
        if new := [_new_row(plan, now) for plan in due if plan.id not in found]:
            rows.create(new)
            found = rows.read([plan.id for plan in due])
        # Asked after the reading, so that no tick is claimed for a one-off that was just spent.
        if found and self._current_plans() is not plans:
            self._agenda = (None, [])
            return
        # In a different order on each beat, so that they share the work rather than race for it.
        for row in random.sample(list(found.values()), len(found)):
            if plan := plans.get(row.id):
                planned, plan.look_at = plan.look_at, self._attend_or_log(plan, row)
                if planned > now and plan.look_at < planned:  # another beat's pending tick
                    self._agenda = (None, [])

    def _attend_or_log(self, plan: Plan, row: BeatEntry) -> int:
        try:
            return self._attend(plan, row)
        except (LockUnavailable, _BrokerDown):
            raise
        except Exception as error:  # one bad entry must not stop the others
            logger.error("Beat cannot send %r, and will try again: %s", row.name, describe(error))
            return _now() + micros(_AFTER_FAILURE)

    def _attend(self, plan: Plan, row: BeatEntry) -> int:
        """Do what the row calls for, and return when to look at it again."""
        now = _now()
        due = plan.due(row, from_micros(now))
        due_at = due.micros
        if row.pending_since is not None and plan.was_sent(from_micros(row.tick)):
            rows.clear_pending(row)
        elif row.pending_since is not None:
            patience = (
                max(due_at - row.pending_since, _LEAST_PATIENCE) if due_at else _MOST_PATIENCE
            )
            take_over_at = row.pending_since + min(patience, _MOST_PATIENCE)
            if now < take_over_at:
                return take_over_at
            self._claim_and_send(plan, row, row.tick)
        elif due.ready and due_at:
            self._claim_and_send(plan, row, due_at)
        else:
            if abs((due_at or 0) - (row.next_due or 0)) > micros(1):
                rows.change(row, next_due=due_at)
            return due_at or now + micros(3600)
        return 0

    def _claim_and_send(self, plan: Plan, row: BeatEntry, tick: int) -> None:
        # First, so that a beat that is cut off claims nothing.
        producer = self._connected_producer()
        next_due = plan.due(BeatEntry(tick=tick, fired=True), from_micros(tick)).micros
        if not rows.change(row, tick=tick, fired=True, pending_since=_now(), next_due=next_due):
            return
        fired_at = from_micros(tick)
        entry = stamped(plan.entry, plan.task_id(row), fired_at, ledger.now())
        beat.info("Scheduler: Sending due task %s (%s)", entry.name, entry.task)
        try:
            self.apply_async(entry, producer=producer, advance=False)
        except Exception:
            self._hang_up()
            raise
        plan.note_sent(fired_at)
        rows.clear_pending(row)

    def _connected_producer(self) -> Any:
        if "producer" not in vars(self):
            connection = self.connection
            if connection.transport.driver_type == "amqp":
                # Otherwise a publish returns before the broker has the message.
                connection.transport_options.setdefault("confirm_publish", True)
            try:
                connection.ensure_connection(max_retries=0)
                self.producer = self.Producer(connection, auto_declare=False)
            except Exception as error:
                self._hang_up()
                raise _BrokerDown(f"The broker: {describe(error)}") from None
        return self.producer

    def _hang_up(self) -> None:
        self.__dict__.pop("producer", None)
        if connection := self.__dict__.pop("connection", None):
            with suppress(Exception):
                connection.collect()


def _now() -> int:
    return to_micros(ledger.now())


def _new_row(plan: Plan, now: int) -> BeatEntry:
    start = plan.start(from_micros(now))
    row = BeatEntry(id=plan.id, name=plan.entry.name, tick=to_micros(start), seen_at=now)
    with suppress(Exception):  # a bad schedule is reported when its row is attended to
        row.next_due = plan.due(row, from_micros(now)).micros
    return row
