"""Tasks that a scheduler starts, or starts again. The tests never import them, only name them."""

import os
import signal
import time
from functools import partial

from celery import shared_task
from celery.worker.request import Request
from django.dispatch import receiver

from django_distlock import current_run, single_instance
from django_distlock.signals import run_started

from .scene import Scene

# A death on this host shows at once, so most tasks can have a lease that outlasts any pause.
recovered = partial(single_instance, key="{key}", on_busy="skip", recover=1, lease=30)


def work(key, deaths):
    """Kill this process in each of the first `deaths` runs."""
    scene = Scene(key)
    scene.note("start")
    if scene.events().count("start") <= deaths:
        os.kill(os.getpid(), signal.SIGKILL)
    return "done"


class OwnRequest(Request):
    def on_accepted(self, *args, **kwargs):
        Scene(self.args[0]).note("accepted")
        super().on_accepted(*args, **kwargs)

    def on_failure(self, *args, **kwargs):
        Scene(self.args[0]).note("on_failure")
        super().on_failure(*args, **kwargs)


@shared_task
def errback(request, error, traceback, key):
    Scene(key).note(f"errback {type(error).__name__}")


@shared_task
@recovered()
def dying(key, deaths):
    return work(key, deaths)


@shared_task(Request=OwnRequest)
@recovered()
def dying_with_own_request(key):
    return Scene(key).work()


@shared_task(acks_late=True, reject_on_worker_lost=True)
@recovered()
def redelivered(key, deaths):
    return work(key, deaths)


@shared_task(bind=True)
@recovered()
def retrying(self, key):
    if not self.request.retries:
        raise self.retry(countdown=0)
    return work(key, 1)


@shared_task(bind=True)
@recovered()
def dying_after_retry(self, key):
    if self.request.retries:
        return "retried"
    Scene(key).work()
    self.retry(countdown=0, throw=False, queue="other")
    os.kill(os.getpid(), signal.SIGKILL)


@shared_task
@recovered(lease=None)
def short_lease(key, raises):
    done = Scene(key).work()
    if raises:
        raise ValueError("The real error.")
    return done


@shared_task
@recovered()
def waiting(key):
    return Scene(key).work()


@shared_task
@recovered(atomic=True, lease=None)  # its tests wait for a renewal to find the lock gone
def atomic(key):
    return Scene(key).work()


@shared_task
@recovered(name="freezing", lease=None)
def freezing(key):
    return Scene(key).work()


@shared_task
@recovered(name="freezing_second", lease=None)
def freezing_second(key):
    return work(key, deaths=1)


@receiver(run_started)
def freeze_before_a_body(run, **kwargs):
    after = {"freezing": [], "freezing_second": ["start"]}
    if run.job in after and Scene(run.key).events() == after[run.job]:
        Scene(run.key).note("froze")
        signal.raise_signal(signal.SIGSTOP)
        Scene(run.key).gate.wait()  # for SIGTERM, which another thread may be the one to receive


@shared_task
@recovered(once_per=1)
def each_second(key, deaths):
    return work(key, deaths)


@shared_task
@recovered()
def stubborn(key):
    try:
        time.sleep(60)
    except Exception:  # the soft time limit
        work(key, 1)


@shared_task(serializer="pickle")
@recovered()
def pickled(key):
    return work(key, 0)


@shared_task(bind=True)
@single_instance(name="ticking", schedule="2s", wait=30)
def ticking(self):
    return [self.request.id, current_run().tick.isoformat()]


@shared_task
@single_instance(name="yearly", schedule="0 0 1 1 *")
def yearly():
    return "done"


@shared_task
@single_instance(name="impatient", schedule="0 0 1 1 *", on_busy="skip")
def impatient():
    return "done"


@shared_task(acks_late=True, reject_on_worker_lost=True)
@recovered()
def waiting_and_redelivered(key):
    return Scene(key).work()


@shared_task
@recovered(recover=0, retries=2, retry_delay=0.1)
def flaky(key, failures, dies=False, secret=""):
    scene = Scene(key)
    scene.note("start")
    if current_run().retries < failures:
        raise ConnectionError("The API is down.")
    if dies:
        os.kill(os.getpid(), signal.SIGKILL)
    return f"{len(secret)} letters" if secret else "done"


@shared_task
def theirs(key, deaths):
    """DISTLOCK_JOBS makes it a job."""
    return work(key, deaths)
