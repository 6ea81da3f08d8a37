"""Jobs as Celery tasks. The decorator may import this before Django has loaded the models."""

from django_distlock.celery.execution import FIRED_AT, is_task, run_task, task_of

__all__ = ["FIRED_AT", "is_task", "run_task", "task_of"]
