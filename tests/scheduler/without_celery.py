"""A program that runs two loops on a clock of its own, where Celery cannot be imported."""

import json
import sys
from datetime import datetime, timedelta, timezone
from unittest import mock

import django

sys.modules.update(dict.fromkeys(["celery", "kombu", "django_celery_beat"]))
django.setup()

from django_distlock.jobs.ticks import from_micros  # noqa: E402
from django_distlock.scheduler.loop import Due, Entry, Loop  # noqa: E402

START = now = datetime(2030, 1, 1, tzinfo=timezone.utc)
attempts = []


class EveryMinute(Entry):
    def due(self, row, now):
        tick = from_micros(row.tick) + timedelta(minutes=1)
        return Due(tick, tick <= now)

    def prepare(self):
        pass

    def send(self, tick, task_id):
        attempts.append([(tick - START).seconds, (now - START).seconds, task_id])
        if len(attempts) == 2:
            raise OSError("the second attempt fails")


def new_loop():
    entries = {"id": EveryMinute("id", "every minute")}
    return Loop(lambda: entries)


loops = [new_loop(), new_loop()]
with mock.patch("django_distlock.runs.ledger.now", side_effect=lambda: now):
    for second in range(181):
        now = START + timedelta(seconds=second)
        for loop in loops:
            while loop.run_once(max_sleep=1) == 0:
                pass
print(json.dumps(attempts))
