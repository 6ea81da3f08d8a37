"""`run_locked --standby`: wait for the lock for ever, and then run."""

import time
from collections.abc import Callable

from django_distlock import conf
from django_distlock.backends.holder import this_process
from django_distlock.db.failures import BadValue
from django_distlock.errors import LockBusy, LockLost, LockUnavailable
from django_distlock.jobs.origins import Likeness, compare
from django_distlock.jobs.spec import JobSpec
from django_distlock.jobs.triggers import Trigger
from django_distlock.locks.acquisition import acquire, holder_of
from django_distlock.locks.lease import Lease
from django_distlock.runs import ledger
from django_distlock.runs.admission import Facts, decide
from django_distlock.runs.verdicts import Outcome, Skipped
from django_distlock.utils.logs import BackgroundLogger
from django_distlock.utils.loops import FailureLog
from django_distlock.utils.text import printable

logger = BackgroundLogger()

_CONTROLS_INTERVAL = 1.0


class Standby:
    """Takes the lock before the job is called, so that waiting leaves nothing in the ledger."""

    def __init__(self, spec: JobSpec, trigger: Trigger) -> None:
        self._spec, self._trigger = spec, trigger
        holder = (spec.lock_options.holder or this_process())._replace(origin=trigger.origin)
        self._options = spec.lock_options._replace(holder=holder)
        self._reason = ""  # the last that was logged

    def run(
        self, call: Callable[[Trigger, Lease], Skipped | None], began: Callable[[], bool]
    ) -> None:
        """Call the job with the lock, until its command has begun."""
        outages = FailureLog(self._spec.name, in_background=True)
        while True:
            try:
                if self._may_run():
                    lease = self._lock()
                    try:
                        # The controls may have changed while we waited.
                        if self._may_run() and call(self._trigger, lease) is None:
                            return
                    finally:
                        lease.release()
            except (LockBusy, LockLost, LockUnavailable) as error:
                if began() or isinstance(error, BadValue):
                    raise
                outages.add(LockUnavailable(str(error)))
            time.sleep(_CONTROLS_INTERVAL)

    def _may_run(self) -> bool:
        """False while the job is paused, or pinned to other nodes. Raises LockUnavailable."""
        facts = Facts(self._spec, self._trigger, conf.node())
        if self._spec.audit:
            facts.controls = ledger.controls(self._spec)
        decision = decide(facts)
        if decision.outcome is not Outcome.RUN:
            self._log(decision.reason)
        return decision.outcome is Outcome.RUN

    def _lock(self) -> Lease:
        wanted = self._spec.lock_for(self._spec.name)
        try:
            return acquire(wanted, self._options._replace(wait=0))
        except LockBusy as busy:
            holder = holder_of(busy)
            likeness = compare(self._trigger.origin, holder.origin if holder else "")
            if likeness is Likeness.DIFFERENT:
                self._log(
                    f"{busy} That is another command line. Give each its own --name.", warns=True
                )
            else:
                self._log(str(busy))
        return acquire(wanted, self._options._replace(wait=None))

    def _log(self, reason: str, *, warns: bool = False) -> None:
        if reason != self._reason:
            self._reason = reason
            log = logger.warning if warns else logger.info
            log("%s stands by: %s", printable(self._spec.name), printable(reason))
