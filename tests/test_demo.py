"""The demo, run as a user runs it."""

import os
import re
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import HTTPCookieProcessor, ProxyHandler, build_opener

import pytest
from django.utils.html import strip_tags

from tests.support.servers import NOT_INSTALLED, Redis, ZooKeeper, free_port, is_installed
from tests.support.waiting import wait_until
from tests.support.zookeeper_client import lock_paths

PROJECT = Path(__file__).resolve().parent.parent / "testproject"
DEMO = [sys.executable, str(PROJECT / "demo.py")]
SMALL = ["--ticks=4", "--tickets=20", "--buyers=30"]
SERVERS = {"redis": Redis, "zookeeper": ZooKeeper}

pytestmark = [pytest.mark.timeout(180), pytest.mark.xdist_group("demo")]


@contextmanager
def demo(*args, **env):
    """The demo in a process group of its own, as a shell would start it."""
    with subprocess.Popen(
        [*DEMO, *map(str, args)],
        env={**os.environ, **env},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def finish(process):
    output = process.communicate()[0]
    with pytest.raises(ProcessLookupError):  # Nodes share the demo's process group.
        os.killpg(process.pid, 0)
    return output


def project_files():
    return {path for path in PROJECT.rglob("*") if "__pycache__" not in path.parts}


@pytest.fixture(scope="module")
def kept(tmp_path_factory):
    """The state folder and the output of one short run."""
    state = tmp_path_factory.mktemp("demo")
    before = project_files()
    with demo(*SMALL, "--keep", state) as process:
        output = finish(process)
    assert process.returncode == 0, output
    assert project_files() == before
    return state, output


def skip_unless_installed(backend):
    kind = SERVERS[backend]
    if not is_installed(kind):
        pytest.skip(f"{kind.__name__} {NOT_INSTALLED} sudo apt-get install {kind.packages}")


def read_through(process, text):
    output = ""
    for line in process.stdout:
        output += line
        if text in line:
            return output
    pytest.fail(f"The demo ended without printing {text!r}:\n{output}")


def locks_on_server(backend, address):
    if backend == "redis":
        import redis

        with redis.Redis.from_url(f"redis://{address}/1") as client:
            return client.keys("distlock:lock:*")
    return lock_paths(address)


@pytest.fixture(scope="module", params=["database", *SERVERS])
def output(request):
    """The output of one short run on each backend."""
    backend = request.param
    if backend == "database":
        return request.getfixturevalue("kept")[1]
    skip_unless_installed(backend)
    with demo(*SMALL, "--backend", backend) as process:
        output = read_through(process, "succeeded")
        address = re.search(r"on (\S+) for the locks", output)[1]
        # The figures alone would look the same if the locks had stayed in the database.
        wait_until(lambda: locks_on_server(backend, address))
        output += process.stdout.read() + finish(process)
    assert process.returncode == 0, output
    return output


def test_ticks_go_on_after_a_node_is_killed(output):
    victim = re.search(r"SIGKILL to (node-\d)", output)[1]
    after = output.partition("SIGKILL")[2]
    assert set(re.findall(r"(node-\d)  succeeded", after)) - {victim}, output
    assert " 0 ran twice, 0 missed" in output


def test_the_sale_is_right_only_with_the_lock(output):
    assert re.search(r"@single_instance +20 +10 +0 +0\n", output), output
    assert int(re.search(r"no lock +(\d+)", output)[1]) > 20, output


def test_the_report_runs_once_under_run_locked(kept):
    state, _ = kept
    env = {**os.environ, "SHOP_STATE_DIR": str(state), "DJANGO_SETTINGS_MODULE": "config.settings"}
    command = [sys.executable, PROJECT / "manage.py", "run_locked", "--min-interval", "3600"]
    command += ["sales_report", "--event", "single"]
    first, second = (subprocess.check_output(command, env=env, text=True) for _ in range(2))
    assert "@single_instance: 20 of 20 sold" in first
    assert "sold" not in second


@pytest.mark.each_vendor
def test_only_the_unguarded_way_oversells_in_a_rush(project):
    project.env["PYTHONPATH"] += os.pathsep + str(PROJECT)
    project.configure(INSTALLED_APPS=["django_distlock", "shop"])
    project.manage("migrate", "shop").check_returncode()
    done = project.manage("rush")
    assert done.returncode == 0, done.stderr
    sold = dict(re.findall(r"(\w+) +sold (\d+) of 5 ", done.stdout))
    assert int(sold.pop("unguarded")) > 5
    assert list(sold.values()) == ["5"] * 4, sold


LAST_ORDER = "WHERE id = (SELECT max(id) FROM shop_order WHERE status = '{}')"


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (
            "INSERT INTO shop_warmup (task_id, node) SELECT task_id, node FROM shop_warmup LIMIT 1",
            "ticks that ran twice: 1",
        ),
        (
            "UPDATE django_distlock_run SET tick = '2020-01-01 00:00:00' WHERE id IN "
            "(SELECT id FROM django_distlock_run WHERE job LIKE '%warm_cache' "
            "AND status = 'succeeded' LIMIT 2)",
            "ticks that ran twice: 1",
        ),
        (
            # A tick that a slow beat and its peer both sent has a skipped row already.
            "UPDATE django_distlock_run SET status = 'skipped' WHERE id = (SELECT id FROM "
            "django_distlock_run WHERE job LIKE '%warm_cache' AND status <> 'skipped' "
            "ORDER BY tick LIMIT 1 OFFSET 1)",
            "ticks that were missed: 1",
        ),
        (
            "INSERT INTO shop_warmup (task_id, node) VALUES ('unknown', 'node-1')",
            "warm-ups that ran without a tick: 1",
        ),
        (
            "UPDATE shop_order SET status = 'sold', seat = 21 " + LAST_ORDER.format("sold out"),
            "tickets sold: 21, not 20",
        ),
        (
            "UPDATE shop_order SET seat = 1 " + LAST_ORDER.format("sold"),
            "tickets for a seat already sold: 1",
        ),
        (
            "UPDATE shop_order SET status = 'waiting' " + LAST_ORDER.format("sold out"),
            "buyers dropped: 1",
        ),
    ],
    ids=["body twice", "tick twice", "missed", "no tick", "oversold", "seat twice", "dropped"],
)
def test_the_verdict_fails_on_a_wrong_database(kept, tmp_path, damage, complaint):
    state = shutil.copytree(kept[0], tmp_path / "state")
    with closing(sqlite3.connect(state / "shop.sqlite3")) as database, database:
        database.execute(damage)
    with demo("--check", state) as process:
        output = finish(process)
    assert process.returncode == 1, output
    assert f"FAILED: {complaint}" in output


@pytest.mark.parametrize(
    ("send", "signum"),
    [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)],
    ids=["Ctrl-C", "SIGTERM to the demo alone"],
)
def test_an_interrupted_demo_leaves_nothing(tmp_path, send, signum):
    with demo(TMPDIR=str(tmp_path)) as process:
        assert any("succeeded" in line for line in process.stdout)
        send(process.pid, signum)
        output = finish(process)
    assert process.returncode == 128 + signum, output
    assert "Traceback" not in output
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("backend", SERVERS)
def test_ctrl_c_stops_the_server(tmp_path, backend):
    skip_unless_installed(backend)
    with demo("--backend", backend, TMPDIR=str(tmp_path)) as process:
        read_through(process, "for the locks")
        os.killpg(process.pid, signal.SIGINT)
        output = finish(process)
    assert process.returncode == 128 + signal.SIGINT, output
    assert "Traceback" not in output
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("typed", "cause", "remedy"),
    [
        (" REDIS ", "redis-server is not on PATH", "apt-get install redis-server"),
        ("Zoo Keeper", "java is not on PATH", "apt-get install zookeeper"),
        ("etcd", "unknown backend 'etcd'", "choose database, redis (apt package redis-server)"),
    ],
)
def test_a_backend_that_cannot_run_is_explained(tmp_path, typed, cause, remedy):
    with demo("--backend", typed, PATH=str(tmp_path)) as process:
        output = finish(process)
    assert process.returncode == 2, output
    assert cause in output
    assert remedy in output
    assert "Traceback" not in output


def test_the_admin_shows_live_nodes_until_ctrl_c(tmp_path):
    port = free_port()
    cookies = HTTPCookieProcessor()
    browser = build_opener(ProxyHandler({}), cookies)

    def page(path, **form):
        data = urlencode(form).encode() if form else None
        with browser.open(f"http://127.0.0.1:{port}/{path}", data, timeout=30) as response:
            return " ".join(strip_tags(response.read().decode()).split())

    with demo("--admin", f"--port={port}", TMPDIR=str(tmp_path)) as process:
        output = read_through(process, "Ctrl-C")
        assert f"http://127.0.0.1:{port}/" in output
        assert "Log in" in page("")
        [csrf] = cookies.cookiejar
        password = re.search(r"Password: +(\S+)", output)[1]
        login = {"username": "admin", "password": password, "csrfmiddlewaretoken": csrf.value}
        assert "Live locks" in page("admin/login/?next=/", **login)
        assert "distlock" in page("static/django_distlock/admin.css")
        runs = "admin/django_distlock/run/?job=shop.tasks.warm_cache"
        wait_until(lambda: re.search(r"warm_cache\W*succeeded[^-]*node-\d", page(runs)))
        one_waiter = r"export_orders default node-\d .* 1 Force release"
        locks = "admin/django_distlock/livelock/?q=export_orders"
        wait_until(lambda: re.search(one_waiter, page(locks)))
        os.killpg(process.pid, signal.SIGINT)
        output += finish(process)
    assert process.returncode == 128 + signal.SIGINT, output
    assert "Traceback" not in output
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("port", "cause"), [(None, "Address already in use"), ("65536", "'65536' is not a port")]
)
def test_a_port_that_cannot_be_used_is_explained(port, cause):
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        demo("--admin", "--port", port or taken.getsockname()[1]) as process,
    ):
        output = finish(process)
    assert process.returncode != 0
    assert cause in output
    assert "Traceback" not in output
