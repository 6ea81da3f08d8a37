"""The jobs that `distlock scheduler` finds, and runs in its children."""

from django_distlock import Interrupted, checkpoint, current_run, single_instance

from .notes import BUDGET, LEASE, MAILING, SCHEDULES, noting_body, stay_alive, this, write_for_tick
from .stored import statement  # noqa: F401


@single_instance(name="invoice", schedule=SCHEDULES["invoice"], recover=BUDGET, atomic=True)
def invoice():
    write_for_tick(1)


@single_instance(name="export", schedule=SCHEDULES["export"], recover=BUDGET)
def export():
    """It ignores a lost lease, and goes on for longer than a recovery takes to start."""
    with noting_body(current_run().task_id) as claim:
        stay_alive(claim, 3.5 * LEASE)


@single_instance(name=MAILING, schedule=SCHEDULES[MAILING])
def mailing():
    """It has no `recover`, so only a hand-over can finish it after a restart."""
    with noting_body(current_run().task_id) as claim:
        try:
            for _ in range(15 * LEASE):
                checkpoint()
                stay_alive(claim, 0.05)
        except Interrupted:
            this.history.note("interrupted", claim=claim)
            raise
