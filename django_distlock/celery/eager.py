"""Running a job that is a Celery task in this process, for `distlock run`."""

import inspect
from dataclasses import replace
from typing import Any

from celery import current_app
from celery.exceptions import Retry

from django_distlock.celery import FIRED_AT
from django_distlock.jobs.registry import DeclaredJob
from django_distlock.jobs.spec import Trigger


def find_task(job: DeclaredJob) -> Any:
    """The task whose body is the job, or None."""

    def is_job(layer: object) -> bool:
        return getattr(layer, "__func__", layer) is job.function

    tasks = current_app.tasks.values()
    return next((task for task in tasks if is_job(inspect.unwrap(task.run, stop=is_job))), None)


def required_arguments(task: Any, job: DeclaredJob) -> tuple[str, ...]:
    """Those of the job, less the one that bind=True supplies."""
    left = inspect.signature(task.run).parameters
    return tuple(name for name in job.required_arguments if name in left)


def call(task: Any, job: DeclaredJob, trigger: Trigger) -> None:
    """Run the task with its request and its hooks, and raise what it raises.

    Celery runs its retries here too, at once. The id and the header keep them on the same tick.
    """

    def apply() -> Any:
        headers = {FIRED_AT: trigger.fired_at.isoformat()}
        result = task.apply(task_id=trigger.task_id, headers=headers, throw=False)
        if isinstance(result.result, BaseException) and result.failed():
            raise result.result
        return result.result

    def status_after(error: BaseException) -> str | None:
        return "retried" if isinstance(error, Retry) else trigger.status_after(error)

    job.call(replace(trigger, status_after=status_after), through=apply)
