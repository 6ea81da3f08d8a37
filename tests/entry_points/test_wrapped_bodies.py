"""However a body is wrapped, it runs under its lock or is refused."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing, contextmanager
from functools import lru_cache, partial, wraps
from importlib import import_module

import pytest
from asgiref.sync import async_to_sync, iscoroutinefunction, sync_to_async
from celery import shared_task
from huey import MemoryHuey

from django_distlock import single_instance
from django_distlock.models import Run
from tests.support.locks import state

pytestmark = pytest.mark.stores("sqlite")
job = single_instance(name="job")
locked = []  # for each body that ran, whether the lock was held meanwhile


@pytest.fixture(autouse=True)
def _forget_bodies():
    locked.clear()


def plain():
    with ThreadPoolExecutor() as stranger:
        locked.append(stranger.submit(state, "job").result() is not None)


async def coroutine():
    plain()


def generator():
    yield plain()


async def async_generator():
    yield plain()


def logged(function):
    return wraps(function)(lambda: function())


def without_wraps(function):
    return lambda: function()


def awaited(function):
    @wraps(function)
    async def wrapper():
        return function()

    return wrapper


class Wrapper:
    def __init__(self, function):
        self.function = function

    def __call__(self):
        return self.function()


class Stream:
    def __call__(self):
        yield plain()


class AsyncCallable:
    async def __call__(self):
        plain()


def call(function):
    return asyncio.run(function()) if iscoroutinefunction(function) else function()


LATE = {
    "wraps over async": logged(coroutine),
    "no wraps over async": without_wraps(coroutine),
    "object over async": Wrapper(coroutine),
    "cache over async": lru_cache(coroutine),
    "async wrapper that forgets to await": awaited(coroutine),
    "wraps over generator": logged(generator),
    "no wraps over generator": without_wraps(generator),
    "object over generator": Wrapper(generator),
    "partial of wraps over generator": partial(logged(generator)),
    "partial of generator object": partial(Stream()),
    "sync_to_async over generator": sync_to_async(generator),
    "wraps over async generator": logged(async_generator),
    "contextmanager": contextmanager(generator),
    "asynccontextmanager": asynccontextmanager(async_generator),
}


@pytest.mark.parametrize("case", LATE)
def test_a_body_that_would_run_after_the_release_fails_the_call(store, case):
    with pytest.raises(TypeError, match="after the lock is released"):
        call(job(LATE[case]))
    assert (locked, Run.objects.get().status) == ([], "failed")


def test_awaiting_a_plain_wrapper_of_an_async_def_names_the_fix(store):
    async def view():
        await job(logged(coroutine))()

    with pytest.raises(TypeError, match="directly above the `async def`"):
        asyncio.run(view())
    assert locked == []


def test_a_task_that_a_wrapper_leaves_for_later_is_cancelled(store):
    with closing(asyncio.new_event_loop()) as loop:
        with pytest.raises(TypeError, match="returned a Task"):
            job(wraps(coroutine)(lambda: loop.create_task(coroutine())))()
        loop.run_until_complete(asyncio.sleep(0))
    assert locked == []


def test_a_generator_object_is_refused_where_it_is_written():
    with pytest.raises(TypeError, match="generator"):
        job(Stream())


IN_TIME = {
    "async_to_sync": async_to_sync(coroutine),
    "asyncio.run": wraps(coroutine)(lambda: asyncio.run(coroutine())),
    "list of generator": wraps(generator)(lambda: list(generator())),
    "sync_to_async": sync_to_async(plain),
    "async object": AsyncCallable(),
    "partial of async": partial(coroutine),
    "partial of async object": partial(AsyncCallable()),
}


@pytest.mark.parametrize("case", IN_TIME)
def test_a_wrapper_that_finishes_the_body_runs_it_under_the_lock(store, case):
    call(job(IN_TIME[case]))
    assert (locked, Run.objects.get().status) == ([True], "succeeded")


def test_a_body_that_has_run_may_return_something_lazy(store):
    @contextmanager
    def timed():
        yield

    @job
    @timed()
    def rows():
        return (number for number in range(2))

    @job
    async def future():
        return asyncio.get_running_loop().create_future()

    assert list(rows()) == [0, 1]
    assert not asyncio.run(future()).cancelled()


def test_a_helper_beside_the_job_is_not_taken_for_its_body(store, monkeypatch):
    monkeypatch.setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "1")  # as in a notebook

    def read():
        yield 1

    async def notify():
        return "sent"

    @job
    def rows():
        return (row for row in list(read()))

    @job
    def start_notifying():
        return asyncio.ensure_future(notify())

    async def cell():
        return await start_notifying()

    assert list(rows()) == [1]
    assert asyncio.run(cell()) == "sent"


@pytest.fixture
def huey(settings, monkeypatch):
    settings.HUEY = queue = MemoryHuey()
    djhuey = import_module("huey.contrib.djhuey")
    # It reads the setting only once, and a queue refuses a second task of the same name.
    monkeypatch.setattr(djhuey, "task", queue.task)
    monkeypatch.setattr(djhuey, "periodic_task", queue.periodic_task)
    return djhuey


HUEY_TASKS = {
    "task": lambda huey: huey.task()(plain),
    "periodic_task": lambda huey: huey.periodic_task(lambda now: True)(plain),
    "db_task": lambda huey: huey.db_task()(plain),
    "on_commit_task": lambda huey: huey.on_commit_task()(plain),
    "wraps over task": lambda huey: logged(huey.task()(plain)),
    "partial of task": lambda huey: partial(huey.task()(plain)),
}


@pytest.mark.parametrize("case", HUEY_TASKS)
def test_it_is_refused_above_a_huey_task(huey, case):
    with pytest.raises(TypeError, match="below @shared_task or @task"):
        job(HUEY_TASKS[case](huey))


def test_it_is_refused_above_a_wrapped_celery_task():
    with pytest.raises(TypeError, match="below @shared_task or @task"):
        job(logged(shared_task(plain)))


def test_below_a_huey_task_the_worker_takes_the_lock(store):
    queue = MemoryHuey()
    queue.task()(job(plain))()
    assert not Run.objects.exists()
    queue.execute(queue.dequeue())
    assert (locked, Run.objects.get().status) == ([True], "succeeded")
