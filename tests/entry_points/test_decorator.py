import inspect
import subprocess
import sys
from datetime import datetime, timedelta, timezone

import pytest
from celery import Celery, shared_task

from django_distlock import current_lease, single_instance
from django_distlock.models import Run


def sell(event_id, buyer="someone"):
    """Sell one ticket."""
    return current_lease()


@pytest.mark.parametrize(
    ("options", "error", "says"),
    [
        ({"name": ""}, ValueError, "1 to 255 characters"),
        ({"key": "a\0b"}, ValueError, "NUL"),
        ({"key": 5}, TypeError, "template or a callable"),
        ({"key": "{event}", "on_busy": "skip"}, ValueError, "Did you mean 'event_id'"),
        ({"key": "{}", "on_busy": "skip"}, ValueError, "not an argument"),
        ({"key": "{event_id", "on_busy": "skip"}, ValueError, "not a valid template"),
        ({"key": "{event_id}"}, TypeError, "on_busy"),
        ({"key": lambda a, b, c: a, "on_busy": "skip"}, TypeError, "cannot take"),
        ({"on_busy": "skipp"}, ValueError, "Did you mean 'skip'"),
        ({"wait": -1}, ValueError, "wait must be between"),
        ({"wait": True}, TypeError, "wait must be seconds"),
        ({"lease": 0}, ValueError, "lease must be between"),
        ({"max_hold": float("nan")}, ValueError, "max_hold"),
        ({"once_per": "61 * * * *"}, ValueError, "Bad minute"),
        ({"once_per": "* * *"}, ValueError, "number of fields"),
        ({"once_per": "0 0 31 2 *"}, ValueError, "cron line"),
        ({"once_per": "daily"}, ValueError, "once_per"),
        ({"once_per": 60, "audit": False}, ValueError, "need the ledger"),
        ({"atomic": "maybe"}, TypeError, "True or False"),
        ({"audit": ""}, TypeError, "True or False"),
        ({"backend": "defualt"}, ValueError, "Did you mean 'default'"),
    ],
)
def test_misuse_is_refused_where_it_is_written(options, error, says):
    with pytest.raises(error, match=says):
        single_instance(**options)(sell)


@pytest.mark.parametrize(
    ("target", "says"),
    [
        (shared_task(name="unlocked")(sell), "below @shared_task"),
        (Celery(set_as_current=False).task(sell, lazy=False, shared=False), "below @shared_task"),
        (staticmethod(sell), "below @staticmethod"),
        ("name", "keywords"),
        (dict, "decorates a function"),
        (lambda: (yield), "generator"),
    ],
    ids=range(6),
)
def test_only_functions_are_decorated(target, says):
    with pytest.raises(TypeError, match=says):
        single_instance(target)


def test_bare_it_keeps_the_function_and_names_the_job_after_it(db):
    job = single_instance(sell)
    assert (job.__doc__, inspect.signature(job)) == (sell.__doc__, inspect.signature(sell))
    assert job(1).token
    assert Run.objects.get().key == "tests.entry_points.test_decorator.sell"


def test_options_as_people_type_them(db):
    assert single_instance(on_busy=" Raise", wait=" 5 ", lease="1M", backend="Default ")(sell)(1)


def test_methods(db):
    class Shop:
        pk = 3

        @single_instance(key="shop:{self.pk}", on_busy="skip")
        def restock(self):
            return self

    shop = Shop()
    assert shop.restock() is shop
    assert Run.objects.get().key == "shop:3"


def test_messages_are_stamped_with_the_time_they_fired():
    with Celery(set_as_current=False, broker="memory://") as app:
        app.conf.task_default_queue = "stamped"  # other tests leave messages on this broker
        task = app.task(single_instance(sell), shared=False)
        with pytest.raises(TypeError, match="event_id"):
            task.delay()
        before = datetime.now(timezone.utc)
        eta = before + timedelta(hours=1)
        task.delay(1)
        task.apply_async([1], eta=eta)
        task.apply_async([1], eta=eta, headers={"distlock_fired_at": before.isoformat()})
        with app.connection() as connection, connection.SimpleQueue("stamped") as queue:
            now, later, kept = (
                datetime.fromisoformat(queue.get(timeout=5).headers["distlock_fired_at"])
                for _ in range(3)
            )
    assert before <= now <= datetime.now(timezone.utc)
    assert (later, kept) == (eta, before)


def test_the_package_imports_before_django_is_set_up():
    code = (
        "import sys, django_distlock as d; d.Lock('a'); d.single_instance(lambda: 1);"
        "assert not {'celery', 'redis', 'kazoo', 'django_distlock.models'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], env={}).returncode == 0
