"""Judges a history, and the rows that were written, against the promises."""

import math
from collections import Counter, defaultdict
from datetime import datetime
from itertools import groupby, pairwise
from typing import NamedTuple

from .actors import LEASE, SHOWS


class Span(NamedTuple):
    """A time in which a lease counted itself valid."""

    start: float
    end: float
    lease: str
    asked: float
    order: list


class Verdict:
    def __init__(self, events, rows, failed_tasks, shared_file=False):
        """`rows` has the names and values of the table that the actors write to."""
        self._events, self._rows = events, rows
        self._data_losses = [fault for fault in events["fault"] if fault.loses_data]
        self.violations, self.counts = [], Counter()
        for show in SHOWS:
            self._one_holder(show)
            self._safe_writes(show)
        self._once_per_tick(failed_tasks)
        self._no_gaps(shared_file)
        for error in events["error"]:
            self.fail("unexpected error", error.trace)
        self.counts.update(
            faults=len(events["fault"]),
            grants=len(events["granted"]),
            losses=sum(end.lost for end in events["ended"]),
            interrupts=sum(refusal.why == "Interrupt" for refusal in events["refused"]),
        )

    def fail(self, kind, detail):
        self.violations.append(f"{kind}: {detail}")

    def _spans(self, show):
        ends = {end.lease: end.at for end in self._events["ended"]}
        until = {valid.lease: valid.until for valid in self._events["valid"]}
        return sorted(
            Span(
                grant.at,
                min(until[grant.lease], ends.get(grant.lease, math.inf)),
                grant.lease,
                grant.asked,
                grant.order,
            )
            for grant in self._events["granted"]
            if grant.lock == show and grant.lease in until
        )

    def _data_was_lost(self, start, end):
        return any(fault.began <= end and start <= fault.at for fault in self._data_losses)

    def _one_holder(self, show):
        spans, open_spans = self._spans(show), []
        for span in spans:
            open_spans = [other for other in open_spans if other.end > span.start]
            for other in open_spans:
                if self._data_was_lost(min(other.asked, span.asked), span.start):
                    self.counts["overlaps after Redis lost data"] += 1
                else:
                    self.fail("two holders", f"{other} and {span}")
            open_spans.append(span)
        for earlier, later in pairwise(spans):
            # Once data is lost, the first to be granted may be the second to say so.
            excused = later.asked < earlier.start and self._data_was_lost(later.asked, later.start)
            if earlier.order >= later.order and not excused:
                self.fail("a token did not rise", f"{earlier} then {later}")

    def _safe_writes(self, show):
        prefix = f"sale {show} "
        sales = sorted((seat, name) for name, seat in self._rows.items() if name.startswith(prefix))
        self.counts["sales"] += len(sales)
        if [seat for seat, _ in sales] != list(range(1, self._rows.get(show, 0) + 1)):
            self.fail("a seat was sold twice or lost", show)
        for sale in self._events["sold"]:
            if sale.receipt.startswith(prefix) and sale.receipt not in self._rows:
                self.fail("a committed write is missing", sale.receipt)
        for sale in self._events["unsold"]:
            if sale.receipt.startswith(prefix) and sale.receipt in self._rows:
                self.fail("a refused write landed", sale.receipt)
        turns = Counter(lease for lease, _ in groupby(name.split()[2] for _, name in sales))
        for lease, count in turns.items():
            if count > 1:
                self.fail("writes interleaved with a successor's", lease)

    def _once_per_tick(self, failed_tasks):
        starters = defaultdict(set)
        for number, start in enumerate(self._events["started"]):
            starters[start.job, start.tick].add(start.task or number)  # a retry is no new start
        for tick, found in starters.items():
            if len(found) > 1:
                self.fail("a tick started twice", tick)
        writes = Counter(name.split()[1] for name in self._rows if name.startswith("tick "))
        for task in {sent.task for sent in self._events["sent"]} | set(writes):
            if writes[task] > 1:
                self.fail("a tick's write landed twice", task)
            elif not writes[task] and task not in failed_tasks:
                self.fail("a tick was sent but never ran", task)
        self.counts["ticks"] = len(starters)

    def _no_gaps(self, shared_file):
        """A beat sends only the latest tick, so one is dropped if no beat could act in time."""
        sent = {datetime.fromisoformat(each.tick): each.at for each in self._events["sent"][::-1]}
        for (tick, at), (following, next_at) in pairwise(sorted(sent.items())):
            if (following - tick).total_seconds() < 1.5:
                continue
            # After a fault, a beat needs a timeout and a retry to find that it is over.
            faults = [
                f for f in self._events["fault"] if f.began < next_at and at < f.at + 2 * LEASE
            ]
            hit = {fault.target for fault in faults if fault.kind != "clock"}
            frozen_writer = shared_file and any(fault.kind == "freeze" for fault in faults)
            if "database" in hit or frozen_writer or {"beat-1", "beat-2", "beat-3"} <= hit:
                self.counts["gaps with no working beat"] += 1
            else:
                self.fail("a tick was missed", f"between {tick} and {following}, at {at:.2f}")
