"""pytest-django fails any test here that touches the database without the `db` fixture."""

import asyncio
import unittest
from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import Celery
from django.core.management import call_command

from django_distlock import (
    Lock,
    LockBusy,
    LockLost,
    LockUnavailable,
    MultiLock,
    Semaphore,
    current_run,
    single_instance,
    transaction_lock,
)
from django_distlock.backends import get_backend, memory
from django_distlock.conf import SettingError
from django_distlock.models import Job, Run
from django_distlock.testing import held, in_memory
from tests.support.app.models import Counter
from tests.support.locks import wait_for_waiters
from tests.support.servers import free_port
from tests.support.stores import redis_locks
from tests.support.waiting import wait_until


@pytest.fixture(autouse=True)
def redis_that_is_not_running(settings):
    settings.DISTLOCK = redis_locks(free_port())


def test_every_call_runs_until_the_block_ends():
    @single_instance(name="nightly", once_per="0 3 * * *", atomic=True, min_interval="1h")
    def nightly():
        return current_run().tick.minute

    with in_memory():
        assert [nightly(), nightly()] == [0, 0]
        with held("nightly"):
            assert nightly() is None
        Lock("forgotten").acquire()
    with in_memory(), held("forgotten"):
        pass
    with pytest.raises(LockUnavailable):
        Lock("a").acquire()


@in_memory()
def test_threads_exclude_each_other_and_take_turns():
    def take():
        with Lock("a") as lease, lease.atomic():
            return lease.token

    def take_row_lock():
        with transaction_lock("a", wait=0):
            pass

    with ThreadPoolExecutor(1) as thread:
        with Lock("a") as lease, lease.atomic():
            with pytest.raises(LockBusy):
                thread.submit(take_row_lock).result()
            turn = thread.submit(take)
            wait_for_waiters("a", 1)
        assert turn.result() > lease.token


@in_memory()
def test_the_other_kinds_and_max_hold():
    with Semaphore("s", 2), Semaphore("s", 2), held("b"):
        assert Semaphore("s", 2).try_acquire() is None
        assert MultiLock(["a", "b"]).try_acquire() is None
    lease = Lock("a", max_hold=0.05).acquire()
    wait_until(lambda: lease.lost)
    with pytest.raises(LockLost):
        lease.check()


def test_it_decorates_a_coroutine_and_a_test_case():
    @in_memory()
    async def test():
        async with Lock("a") as lease:
            return lease.name

    @in_memory()
    class Case(unittest.TestCase):
        @classmethod
        def setUpClass(cls):  # as Django's setUpTestData() does
            Lock("a").acquire().release()

        def setUp(self):
            self.lease = Lock("a").acquire()

        def runTest(self):
            assert not self.lease.lost

    assert asyncio.run(test()) == "a"
    result = unittest.TestSuite([Case()]).run(unittest.TestResult())
    assert (result.testsRun, result.wasSuccessful(), memory.blocks) == (1, True, [])
    with pytest.raises(TypeError, match="fixture"):
        in_memory()(type("TestPlain", (), {}))


@in_memory()
def test_run_locked(capsys):
    for _ in range(2):
        call_command("run_locked", "--once-per=1h", "diffsettings")
    call_command("run_locked", "--standby", "diffsettings")
    with held("diffsettings"):
        call_command("run_locked", "--once-per=1h", "--recover=1", "diffsettings")
    assert capsys.readouterr().out.count("SECRET_KEY") == 3


@in_memory()
def test_a_call_as_a_worker_makes_it():
    with Celery(set_as_current=False, fixups=[], broker="memory://") as app:

        @app.task(acks_late=True, shared=False)
        @single_instance(name="task", once_per="1h", recover=1, atomic=True, limit=2)
        def task():
            return "ran"

        task.push_request(id="1", called_directly=False, args=[], kwargs={}, delivery_info={})
        assert task.run() == "ran"


def test_in_a_test_case_an_atomic_job_rolls_back_and_nothing_is_recorded(db):
    @single_instance(name="failing", atomic=True)
    def failing():
        Counter.write(1)
        raise KeyError

    with in_memory(), pytest.raises(KeyError):
        failing()
    assert (Counter.read(), Run.objects.count(), Job.objects.count()) == (0, 0, 0)


def test_it_cannot_be_chosen_in_settings(settings):
    settings.DISTLOCK = {"default": {"BACKEND": "django_distlock.backends.memory.MemoryBackend"}}
    with pytest.raises(SettingError, match="in_memory"):
        get_backend()
