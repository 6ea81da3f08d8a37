"""What a scheduler's children inherit, and what they leave behind."""

import gzip
import json
import os
import signal
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import psutil
import pytest

from django_distlock.models import Run
from tests.entry_points.test_exec import become_subreaper
from tests.scheduler.conftest import is_gone, one_tick, open_calls, statuses
from tests.support.servers import HOST, Redis
from tests.support.waiting import wait_until

on_postgres = pytest.mark.stores("postgres")
only_linux = pytest.mark.skipif(sys.platform != "linux", reason="It needs forks or subreapers.")


@pytest.fixture
def sentry():
    """A server that stands in for Sentry's. It has `dsn`, and `errors`, the text of each."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            for item in map(json.loads, gzip.decompress(body).splitlines()):
                server.errors += [e["value"] for e in item.get("exception", {}).get("values", ())]
            self.send_response(200)
            self.end_headers()

    with HTTPServer((HOST, 0), Handler) as server:
        server.dsn, server.errors = f"http://key@{HOST}:{server.server_port}/1", []
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield server
        server.shutdown()


@only_linux
@pytest.mark.stores("postgres-pool", "mariadb")
def test_forked_children_share_no_connection(site, servers):
    url = f"redis://{HOST}:{servers.get(Redis).port}/2"
    cache = {"BACKEND": "django.core.cache.backends.redis.RedisCache", "LOCATION": url}
    site.project.configure(CACHES={"default": cache}, REDIS_URL=url)
    site.due("""
        import redis
        from django.core.cache import cache

        client, loaded_in = redis.Redis.from_url(settings.REDIS_URL), os.getpid()

        def use_all(name):
            Counter.write(os.getpid(), name)
            cache.set(name, os.getpid())
            assert Counter.read(name) == cache.get(name) == os.getpid()
            assert client.echo(name) == name.encode()

        def work():
            use_all(current_run().job)
            note("connected", loaded_in=loaded_in)
            wait_for("finish")
            use_all(current_run().job)

        use_all("import")

        @due()
        def a():
            work()

        @due()
        def b():
            work()
    """)
    scheduler = site.manage("distlock", "scheduler", "--once")
    wait_until(lambda: len(site.notes("connected")) == 2)
    assert {note.loaded_in for note in site.notes("connected")} == {scheduler.pid}
    parent = psutil.Process(scheduler.pid)
    family = [parent, *parent.children(recursive=True)]
    ends = [(c.laddr, c.raddr) for each in family for c in each.net_connections("tcp")]
    assert len(set(ends)) == len(ends) >= 6
    site.set("finish")
    assert scheduler.wait(30) == 0
    assert statuses("a") == statuses("b") == ["succeeded"]


@only_linux
@on_postgres
def test_a_metrics_port_stays_the_schedulers_and_sentry_hears_from_children(site, sentry):
    site.project.configure(SENTRY_DSN=sentry.dsn, HOST=HOST)
    (site.folder / "site_app" / "apps.py").write_text("""
import prometheus_client, sentry_sdk
from django.apps import AppConfig
from django.conf import settings
from sentry_sdk.integrations.logging import LoggingIntegration

class Config(AppConfig):
    name = "site_app"

    def ready(self):
        self.metrics, _ = prometheus_client.start_http_server(0, settings.HOST)
        sentry_sdk.init(
            settings.SENTRY_DSN,
            integrations=[LoggingIntegration(level=None, event_level=40)],
            http_proxy="",
            auto_enabling_integrations=False,
            _experiments={"transport_compression_algo": "gzip"},
        )
        sentry_sdk.capture_exception(ValueError("at start"))
        sentry_sdk.flush(30)  # its thread now waits for more, and no child will have that thread
""")
    site.due("""
        import psutil, sentry_sdk, socket
        from django.apps import apps

        @due()
        def scrapes():
            assert "LISTEN" not in [each.status for each in psutil.Process().net_connections()]
            address = apps.get_app_config("site_app").metrics.server_address
            with socket.create_connection(address) as metrics:
                metrics.sendall(b"GET / HTTP/1.0\\r\\n\\r\\n")
                assert b"python_info" in metrics.makefile("rb").read()

        @due()
        def fails():
            for text in ("first", "second"):
                sentry_sdk.capture_exception(ValueError(text))
                wait_for(text)
            raise ValueError("last")
    """)
    scheduler = site.manage("distlock", "scheduler", "--once")
    for text in ("first", "second"):  # not only at its exit, which a kill would prevent
        wait_until(lambda text=text: text in sentry.errors)
        site.set(text)
    assert scheduler.wait(30) == 0
    assert statuses("scrapes") == ["succeeded"]
    assert sentry.errors == ["at start", "first", "second", "last"]


SAYS_WHO_LOADED_IT = """
loaded_in = os.getpid()

@due(keep_output=True)
def job():
    print("printed")
    note("ran", loaded_in=loaded_in)
"""


@on_postgres
def test_a_spawned_childs_run_is_found_although_the_pid_is_a_launchers(site):
    launcher = site.folder / "launcher"  # as a virtual environment's python.exe is on Windows
    launcher.write_text(f'#!/bin/sh\n"{sys.executable}" "$@"\nexit $?\n')
    launcher.chmod(0o755)
    site.due(f"{SAYS_WHO_LOADED_IT}\nsys.executable = {str(launcher)!r}")
    site.once("--spawn")
    (ran,) = site.notes("ran")
    assert ran.loaded_in == ran.pid
    assert "job: succeeded in" in site.output()
    assert Run.objects.get().output == "printed\n"


@on_postgres
def test_a_log_queue_makes_children_spawn_so_that_their_records_arrive(site):
    site.due("""
        import atexit, logging.handlers, queue

        records, logger = queue.Queue(), logging.getLogger("shop")
        logger.addHandler(logging.handlers.QueueHandler(records))
        listener = logging.handlers.QueueListener(records, logging.FileHandler("log"))
        listener.start()
        atexit.register(listener.stop)

        @due()
        def job():
            logger.warning("from a child")
    """)
    site.once()
    assert (site.folder / "log").read_text() == "from a child\n"


@only_linux
@on_postgres
def test_a_scheduler_that_can_fork_no_more_exits_and_its_runs_go_on(site):
    one_tick(site, job=("wait_for('finish')",))
    scheduler = site.scheduler()
    (began,) = wait_until(lambda: site.notes("began"))
    os.kill(psutil.Process(began.pid).ppid(), signal.SIGKILL)
    assert scheduler.wait(30) == 1
    assert "CommandError: The process that forks the children has been killed." in site.output()
    site.set("finish")
    wait_until(lambda: statuses("job") == ["succeeded"] and not open_calls())


@only_linux
@on_postgres
def test_what_a_run_leaves_behind_ends_with_it_and_leaves_no_zombie(site):
    """A subreaper inherits orphans as PID 1 does."""
    site.due("""
        from django_distlock.signals import run_finished
        from tests.scheduler.conftest import is_gone

        def pipeline(name):
            return f"sh -c 'echo $$ > {name}; exec sleep 900' | cat"

        def still_under_the_lock(run, **_):
            if run.job == "times_out":
                Path("ended").write_text(str(is_gone(int(Path("left").read_text()))))

        run_finished.connect(still_under_the_lock)

        @due()
        def times_out():
            program = subprocess.Popen(pipeline("left"), shell=True)
            while not (Path("left").exists() and Path("left").read_text()):
                time.sleep(0.02)
            program.kill()  # only the shell, as subprocess.run(timeout=...) does

        @due(max_hold=2)
        def hangs():
            print("before the kill")
            subprocess.Popen(pipeline("killed"), shell=True)
            wait_for("killed")
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            time.sleep(900)
    """)
    site.project.env.pop("PYTHONUNBUFFERED", None)
    scheduler = site.scheduler(preexec_fn=become_subreaper)
    wait_until(lambda: "times_out: succeeded" in site.output() and "hangs: lost" in site.output())
    assert (site.folder / "ended").read_text() == "True"
    assert "before the kill" in site.output()
    assert is_gone(int((site.folder / "killed").read_text()))
    wait_until(lambda: len(psutil.Process(scheduler.pid).children(recursive=True)) == 1)


@on_postgres
def test_eager_tasks_run_in_a_child_with_no_broker(site):
    settings = site.folder / "site_settings.py"
    settings.write_text(settings.read_text().replace('"celery", "kombu", ', ""))
    site.due("""
        from celery import Celery

        app = Celery(broker="memory://")
        app.conf.task_always_eager = True
        app.set_default()

        @app.task(bind=True)
        @due()
        def job(self):
            note("ran", is_eager=self.request.is_eager)
    """)
    site.once()
    (ran,) = site.notes("ran")
    assert ran.is_eager
    assert ran.pid != site.project.processes[0].pid
    assert statuses("job") == ["succeeded"]
