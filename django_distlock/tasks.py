"""The Celery task `django_distlock.tasks.prune`, to put in a beat schedule."""

from collections import Counter
from importlib.util import find_spec

from django_distlock.operations import pruning

if find_spec("celery"):  # other task queues import every app's `tasks` too
    from celery import shared_task

    @shared_task  # type: ignore[untyped-decorator]
    def prune() -> dict[str, int]:
        """Like `manage.py distlock prune`. Two at once do no harm."""
        removed: Counter[str] = Counter()
        for what, count in pruning.prune():
            removed[what] += count
        return dict(removed)
