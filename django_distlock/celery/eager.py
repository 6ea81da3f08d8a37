"""Running a job that is a Celery task in this process, for `distlock run`."""

from dataclasses import replace
from typing import Any

from celery import current_app
from celery.exceptions import Retry

from django_distlock.celery.execution import BY_HAND, FIRED_AT, job_of
from django_distlock.celery.starter import load_project_app
from django_distlock.jobs.registry import DeclaredJob
from django_distlock.jobs.triggers import Trigger
from django_distlock.jobs.wrappers import signature_of


def load_tasks() -> list[Any]:
    """Import the project's tasks, as a worker does, and return them."""
    return list((load_project_app() or current_app).tasks.values())


def find_task(tasks: list[Any], job: DeclaredJob) -> Any:
    """The task whose body is the job, or None."""
    return next((task for task in tasks if job_of(task) is job), None)


def required_arguments(task: Any, job: DeclaredJob) -> tuple[str, ...]:
    """Those of the job, less the one that bind=True supplies."""
    left = signature_of(task.run).parameters
    return tuple(name for name in job.required_arguments if name in left)


def call(task: Any, job: DeclaredJob, trigger: Trigger) -> None:
    """Run the task with its request and its hooks, and raise what it raises.

    Celery runs its retries here too, at once. The id and the header keep them on the same tick.
    """

    def apply() -> Any:
        headers = {FIRED_AT: trigger.fired_at.isoformat(), BY_HAND: True}
        result = task.apply(task_id=trigger.task_id, headers=headers, throw=False)
        if isinstance(result.result, BaseException) and result.failed():
            raise result.result
        return result.result

    def status_after(error: BaseException) -> str | None:
        return "retried" if isinstance(error, Retry) else trigger.status_after(error)

    job.call(replace(trigger, status_after=status_after, logs_errors=True), through=apply)
