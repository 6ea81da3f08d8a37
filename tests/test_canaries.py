"""The private parts of Python and Celery that we use. A failure here names the one that changed."""

import subprocess
import sys

from celery import Celery, _state

from tests.support.waiting import TIMEOUT

SHUTDOWN = """
import threading
from concurrent.futures import ThreadPoolExecutor

executor = ThreadPoolExecutor()
worker = executor.submit(threading.current_thread).result()
print(worker.is_alive())
threading._shutdown()
print(worker.is_alive())
"""


def test_threading_shutdown_ends_an_executors_idle_workers_and_returns():
    """management/program/in_process.py waits for a command's threads with it."""
    result = subprocess.run(
        [sys.executable, "-c", SHUTDOWN], capture_output=True, text=True, timeout=TIMEOUT
    )
    assert (result.stdout.split(), result.stderr, result.returncode) == (["True", "False"], "", 0)


def test_celery_state_get_active_apps_lists_an_app_that_is_not_current():
    """checks.py finds each app's time zone with it, and celery/starter.py the project's app."""
    with Celery("canary", set_as_current=False) as app:
        assert app in _state._get_active_apps()
