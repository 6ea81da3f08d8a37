"""Celery beat on every node, with no leader."""

from django_distlock.beat.scheduler import Scheduler

__all__ = ["Scheduler"]
