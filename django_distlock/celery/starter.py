"""Starting owed calls of Celery tasks, by sending their messages."""

from collections.abc import Callable

from django_distlock.jobs.spec import Controls
from django_distlock.models import OwedRun
from django_distlock.scheduling.sweep import Starter


class QueueStarter(Starter):
    def __init__(self, on_sent: Callable[[str], None]) -> None:
        self.jobs = {}

    def can_start(self, row: OwedRun, controls: Controls) -> bool:
        return False

    def start(self, row: OwedRun) -> None:
        raise NotImplementedError
