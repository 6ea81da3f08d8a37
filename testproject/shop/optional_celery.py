"""Lets the shop run with or without Celery. A real project picks one, and needs no such module."""

from typing import Any

try:
    from celery import shared_task

    HAS_CELERY = True
except ImportError:
    HAS_CELERY = False

    def shared_task(function: Any = None, **options: Any) -> Any:
        """Leave the function as it is."""
        return function or shared_task
