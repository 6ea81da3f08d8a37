"""What users' code may rely on. Add to these lists with care, and never change or remove a line."""

import inspect

import pytest
from django.dispatch import Signal
from django.utils.module_loading import import_string

import django_distlock
from django_distlock import Lease, Lock, LockError, conf, signals, testing, urls
from django_distlock.backends.base import Backend
from django_distlock.management.commands import distlock, run_locked
from django_distlock.models import Event, Job, Run, Schedule

SIGNATURES = {
    "Lock": "(name, *, wait=60, lease=None, max_hold=None, backend='default')",
    "Lock.acquire": "(self)",
    "Lock.aacquire": "async (self)",
    "Lock.try_acquire": "(self)",
    "Lease.release": "(self)",
    "Lease.arelease": "async (self)",
    "Lease.check": "(self)",
    "Lease.on_lost": "(self, fn)",
    "Lease.atomic": "(self, *, using=None, wait=60)",
    "current_lease": "()",
    "transaction_lock": "(name, *, using=None, wait=60)",
    "single_instance": "(function=None, /, *, name=None, key=None, wait=0, on_busy=None, "
    "once_per=None, min_interval=None, atomic=False, nodes=None, audit=True, lease=None, "
    "max_hold=None, backend='default', schedule=None, recover=0, limit=None, keys=None, "
    "keep_output=False, retries=0, retry_delay=10, expires=None)",
    "add_schedule": "(name, job, when, *, args=(), kwargs=None, timezone=None)",
    "remove_schedule": "(name)",
    "checkpoint": "()",
    "Semaphore": "(name, limit, *, wait=60, lease=None, max_hold=None, backend='default')",
    "MultiLock": "(names, *, wait=60, lease=None, max_hold=None, backend='default')",
    "send_once": "(signature, *, countdown=0)",
    "testing.in_memory": "()",
    "current_run": "()",
    "testing.held": "(name, *, backend='default')",
}


def public(namespace):
    return {name for name in vars(namespace) if not name.startswith("_")}


def test_the_names():
    errors = {"LockError", "LockBusy", "LockLost", "LockUnavailable"}
    others = {"Lock", "Lease", "current_lease", "single_instance", "transaction_lock"}
    others |= {"current_run", "Semaphore", "MultiLock", "send_once", "checkpoint", "Interrupted"}
    others |= {"add_schedule", "remove_schedule"}
    assert set(django_distlock.__all__) == errors | others
    assert all(issubclass(getattr(django_distlock, name), LockError) for name in errors)
    assert testing.__all__ == ["held", "in_memory"]
    assert public(Lock) == {"acquire", "aacquire", "try_acquire"}
    methods = {"check", "on_lost", "atomic", "release", "arelease"}
    assert public(Lease) == {"name", "token", "tokens", "epoch", "lost"} | methods
    sent = {name for name, value in vars(signals).items() if isinstance(value, Signal)}
    runs = {"run_started", "run_finished", "run_skipped", "run_crashed"}
    assert sent == runs | {"lease_lost", "backend_switched"}
    assert conf.NAMES == (
        "DISTLOCK",
        "DISTLOCK_DATABASE",
        "DISTLOCK_JOBS",
        "DISTLOCK_METRICS_TOKEN",
        "DISTLOCK_NODE",
        "DISTLOCK_RETENTION",
    )


@pytest.mark.parametrize("path", SIGNATURES)
def test_the_signatures(path):
    target = django_distlock
    for name in path.split("."):
        target = getattr(target, name)
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(target).parameters.values()]
    kind = "async " if inspect.iscoroutinefunction(target) else ""
    assert f"{kind}{inspect.Signature(bare)}" == SIGNATURES[path]


@pytest.mark.parametrize(
    ("path", "options"),
    [
        ("database.DatabaseBackend", "DATABASE"),
        ("redis.RedisBackend", "CACHE CLUSTER URL"),
        ("redlock.RedlockBackend", "URLS"),
        ("zookeeper.ZooKeeperBackend", "HOSTS CHROOT USERNAME PASSWORD TLS RETRY"),
    ],
)
def test_the_backends(path, options):
    backend = import_string(f"django_distlock.backends.{path}")
    assert issubclass(backend, Backend)
    assert set(backend.option_names) == set(options.split())


@pytest.mark.parametrize(
    ("model", "fields"),
    [
        (
            Run,
            "job key tick status reason node pid task_id retries token error output "
            "started_at finished_at",
        ),
        (Job, "name paused nodes"),
        (Schedule, "name job when args kwargs timezone enabled"),
        (Event, "kind subject detail actor reason created_at"),
    ],
)
def test_the_ledger(model, fields):
    assert {field.name for field in model._meta.fields if field.editable} == {"id", *fields.split()}


def test_the_views():
    names = [each.name for each in urls.urlpatterns]
    assert (urls.app_name, names) == ("django_distlock", ["health", "metrics"])


def test_the_commands():
    def flags(parser):
        return {flag for action in parser._actions for flag in action.option_strings}

    own = "name wait once-per min-interval lease max-hold backend skip-exit-code exec"
    own += " recover standby limit"
    parser, base = (m.Command().create_parser("manage.py", "x") for m in (run_locked, distlock))
    assert flags(parser) - flags(base) == {f"--{flag}" for flag in own.split()}
    (actions,) = [action.choices for action in base._actions if action.dest == "action"]
    assert {name: flags(each) - flags(base) for name, each in actions.items()} == {
        "list": {"--json"},
        "history": {"--json", "--limit"},
        "status": {"--json", "--strict"},
        "release": {"--reason", "--backend"},
        "pause": {"--reason"},
        "resume": {"--reason"},
        "pin": {"--reason"},
        "run": {"--tick", "--reason", "--args", "--kwargs"},
        "rerun": {"--job", "--reason"},
        "dismiss": {"--job", "--reason"},
        "prune": set(),
        "scheduler": {"--concurrency", "--grace", "--once", "--spawn"},
    }
