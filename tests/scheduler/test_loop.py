import json

import pytest


@pytest.mark.stores("sqlite")
def test_without_celery_two_loops_send_each_tick_once_and_repeat_a_failed_send(project):
    result = project.run("tests.scheduler.without_celery")

    assert result.returncode == 0, result.stderr
    ticks, sent_at, task_ids = zip(*json.loads(result.stdout), strict=True)
    assert ticks == (60, 120, 120, 180)
    assert sent_at == (60, 120, 125, 180)
    assert task_ids[1] == task_ids[2]
    assert len(set(task_ids)) == 3
