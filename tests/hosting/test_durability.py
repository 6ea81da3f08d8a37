"""What we have granted or started survives a crash of the database, or `check --deploy` says so."""

import os
import signal
from contextlib import closing, contextmanager

import psutil
import pytest
from django.core import checks
from django.db import connection, transaction

from django_distlock import Lock, single_instance
from django_distlock.db.private import private_database
from django_distlock.db.sql import fetch
from django_distlock.models import Run
from tests.support.database_faults import Admin
from tests.support.databases import sql
from tests.support.locks import holder
from tests.support.nodes import NodeDied
from tests.support.waiting import wait_until

on_postgres = pytest.mark.stores("postgres", "pgbouncer")


def reconnect(store):
    connection.close()
    if store.name == "pgbouncer":
        store.server.restart()


@contextmanager
def synchronous_commit(store, value):
    sql(f"ALTER DATABASE postgres SET synchronous_commit = {value}")
    try:
        reconnect(store)
        yield
    finally:
        store.server.start()
        reconnect(store)
        sql("ALTER DATABASE postgres RESET synchronous_commit")
        reconnect(store)


@contextmanager
def ending_in_a_crash(store):
    """Only a commit that waits for the disk gets there."""
    server = getattr(store.server, "postgres", store.server)
    with synchronous_commit(store, "off"):
        writer = "SELECT pid FROM pg_stat_activity WHERE backend_type = 'walwriter'"
        process = psutil.Process(wait_until(lambda: sql(writer))[0])
        process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            server.kill()


@on_postgres
def test_a_grant_survives_a_crash(store, node):
    with ending_in_a_crash(store):
        node("a", lease=600).acquire("a")
    assert Lock("a").try_acquire() is None
    assert holder("a") == "a"


def start_a_tick(started, finish):
    single_instance(name="job", once_per="36500d")(lambda: started.set() or finish.wait())()


@on_postgres
def test_a_start_survives_a_crash(store, node, flag):
    with ending_in_a_crash(store):
        started = flag()
        node(lease=600).start(start_a_tick, started, flag())
        started.wait()
    assert Run.objects.get().status == "running"


def commit_and_die(isolation):
    """The lock's release would flush the job's commit along with its own."""

    @single_instance(name="job", atomic=True)
    def job():
        transaction.on_commit(lambda: os._exit(0))

    sql(f"SET default_transaction_isolation = '{isolation}'")
    job()


@pytest.mark.stores("postgres")
@pytest.mark.parametrize("isolation", ["read committed", "serializable"])
def test_an_atomic_jobs_success_survives_a_crash(store, node, isolation):
    with ending_in_a_crash(store), pytest.raises(NodeDied):
        node(lease=600).call(commit_and_die, isolation)
    assert Run.objects.get().status == "succeeded"


@on_postgres
@pytest.mark.parametrize(("sites", "ours"), [("local", "on"), ("remote_apply", "remote_apply")])
def test_the_stronger_setting_applies_to_us_alone(store, sites, ours):
    show = "SHOW synchronous_commit"
    with synchronous_commit(store, sites):
        assert private_database("default").run(lambda db: fetch(db, show)) == [(ours,)]
        assert {sql(show) for _ in range(5)} == {(sites,)}


def hints():
    found = checks.run_checks(tags=["distlock"], include_deployment_checks=True)
    return [message.hint for message in found if message.id == "django_distlock.W014"]


@pytest.mark.stores("postgres", "redis")
def test_the_check_names_fsync(store):
    assert hints() == ["Set fsync = on on the server."]  # the tests' server runs without it


@pytest.mark.stores("mariadb")
def test_the_check_names_mysqls_flush_setting(store):
    name = "innodb_flush_log_at_trx_commit"
    assert hints() == [f"Set {name} = 1 on the server."]
    with closing(Admin(store.server)) as admin:
        admin.run(f"SET GLOBAL {name} = 1")
        try:
            assert hints() == []
        finally:
            admin.run(f"SET GLOBAL {name} = 2")
