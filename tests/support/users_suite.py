"""A project's own tests. test_users_tests.py runs them under Django's runner and under pytest."""

from concurrent.futures import ThreadPoolExecutor

from django.db import transaction
from django.test import SimpleTestCase, TestCase, TransactionTestCase

from django_distlock import Lock, LockBusy, single_instance
from django_distlock.models import Run
from django_distlock.testing import held, in_memory
from tests.support.app.models import Counter


@single_instance(name="yearly", once_per="0 0 1 1 *", atomic=True)
def yearly():
    Counter.write(Counter.read() + 1)
    return Counter.read()


class Shared:
    def test_a_job_runs(self):
        assert [yearly(), yearly()] == [1, None]
        assert Run.objects.count() == 2

    def test_the_next_test_starts_clean(self):
        assert not Run.objects.exists()
        assert yearly() == 1

    def test_held(self):
        with held("yearly"):
            assert yearly() is None
            with self.assertRaisesMessage(LockBusy, "other-node"):
                Lock("yearly", wait=0.05).acquire()
        assert yearly() == 1

    def test_another_thread_is_a_rival(self):
        with ThreadPoolExecutor(1) as thread:
            with transaction.atomic(), Lock("a"):
                pass
            with Lock("a", wait=0):
                assert thread.submit(Lock("a").try_acquire).result() is None
            thread.submit(lambda: Lock("a", wait=0).acquire().release()).result()


class InATransaction(Shared, TestCase):
    def test_a_forgotten_lease(self):
        with held("forgotten"):
            assert Lock("forgotten").try_acquire() is None
        assert not Lock("forgotten", wait=0).acquire().lost

    test_a_forgotten_lease_again = test_a_forgotten_lease


class WithRealCommits(Shared, TransactionTestCase):
    pass


@in_memory()
class WithNoDatabase(SimpleTestCase):
    def test_an_atomic_job_runs_at_every_call(self):
        job = single_instance(name="hourly", once_per="1h", atomic=True)(lambda: "ran")
        assert [job(), job()] == ["ran", "ran"]
        with held("hourly"):
            assert job() is None
