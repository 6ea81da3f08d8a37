"""The jobs that `distlock scheduler` finds, and runs in its children."""

from django_distlock import current_run, single_instance

from .notes import BUDGET, LEASE, SCHEDULES, noting_body, stay_alive, write_for_tick


@single_instance(name="invoice", schedule=SCHEDULES["invoice"], recover=BUDGET, atomic=True)
def invoice():
    write_for_tick(1)


@single_instance(name="export", schedule=SCHEDULES["export"], recover=BUDGET)
def export():
    """It ignores a lost lease, and goes on for longer than a recovery takes to start."""
    with noting_body(current_run().task_id) as claim:
        stay_alive(claim, 3.5 * LEASE)
