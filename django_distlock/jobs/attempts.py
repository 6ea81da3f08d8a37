"""What the ledger knows of a task id, and so whether one of its messages may run."""

import os
from collections.abc import Sequence

from django_distlock.jobs.outcomes import Duplicate, PutOff
from django_distlock.jobs.spec import Trigger
from django_distlock.models import Run
from django_distlock.utils.text import digest


class Attempts:
    def __init__(self, job: str, key: str, trigger: Trigger, runs: Sequence[Run] = ()) -> None:
        """`runs` are those with the trigger's task id, oldest first."""
        self._delivery = delivery = trigger.delivery
        series = digest(job, key)
        # Retries and redeliveries go on with the tick of the first.
        self.first = next((run for run in runs if run.series == series), None)
        self.lineage = os.urandom(16).hex()  # what a message shares with its copies and retries
        if delivery:
            self.lineage = digest(job, key, trigger.task_id, delivery.replacements)
        self._stem = f"{self.lineage}.{trigger.retries}:"
        self.earlier = [run for run in runs if (run.attempt or "").startswith(self._stem)]

    @property
    def look_unfinished(self) -> bool:
        return bool(self.earlier) and self.earlier[-1].status == Run.Status.RUNNING

    def next_id(self, *, locked: bool) -> str:
        """What to store in `Run.attempt`. It is unique, so that of two copies only one can."""
        if not (self.earlier and self._delivery):
            return f"{self._stem}0"
        last = self.earlier[-1]
        put_off_before_its_body = last.status == Run.Status.SKIPPED and last.series
        if not (put_off_before_its_body or last.claim in self._delivery.unused_claims):
            if self.look_unfinished and not locked:
                where = f"{last.node} (pid {last.pid})"
                raise PutOff(f"This attempt has not ended on {where}.", behind_itself=True)
            crashed = last.status in (Run.Status.RUNNING, Run.Status.CRASHED)
            if not (crashed and self._delivery.acks_late):
                raise duplicate_of(last)
        return f"{self._stem}{int(str(last.attempt).partition(':')[2]) + 1}"


def duplicate_of(run: Run) -> Duplicate:
    return Duplicate(f"It is a copy of a message that {run.node} (pid {run.pid}) has handled.")
