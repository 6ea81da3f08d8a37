"""Each way to install, in a clean environment. These download packages, so run them by name."""

import json
import os
import re
import shutil
import subprocess
import sys
import uuid
import venv
from pathlib import Path
from zipfile import ZipFile

import pytest

from tests.support.servers import Redis, ZooKeeper
from tests.support.stores import database_locks, redis_locks, zookeeper_locks

pytestmark = [pytest.mark.install, pytest.mark.timeout(600)]

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
SERVERS = {"redis": (Redis, redis_locks), "zookeeper": (ZooKeeper, zookeeper_locks)}


def run(*command, cwd, check=True):
    ours = ("PYTHONPATH", "DJANGO_SETTINGS_MODULE")
    env = {name: value for name, value in os.environ.items() if name not in ours}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done.stdout


def environment(folder, *requirements):
    """Its Python."""
    venv.create(folder / "env", symlinks=True)
    python = folder / "env/bin/python"
    pip = (sys.executable, "-m", "pip", "--python", python)
    run(*pip, "install", "--no-compile", *requirements, cwd=folder)
    return python


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Of the last commit."""
    folder = tmp_path_factory.mktemp("dist")
    run("git", "clone", ROOT, "clone", cwd=folder)
    run(sys.executable, "-m", "build", "--outdir", folder, "clone", cwd=folder)
    [wheel], [sdist] = folder.glob("*.whl"), folder.glob("*.tar.gz")
    return {"wheel": wheel.as_uri(), "sdist": sdist.as_uri(), "git": f"git+{ROOT.as_uri()}"}


@pytest.mark.parametrize("extra", ["", "celery", "beat", "metrics", "redis", "zookeeper"])
@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_it_runs_a_job(sources, servers, tmp_path, source, extra):
    server, locks = SERVERS.get(extra, (None, database_locks))
    alias = locks(server and servers.get(server).port)["default"] | {"PREFIX": uuid.uuid4().hex}
    python = environment(tmp_path, f"django-distlock[{extra}] @ {sources[source]}")
    script = shutil.copy(HERE / "first_job.py", tmp_path)
    output = run(python, script, extra, json.dumps({"default": alias}), cwd=tmp_path)
    assert "It ran." in output
    assert "All is well." in output


def test_the_wheel_has_the_whole_package_and_nothing_else(sources):
    with ZipFile(sources["wheel"].removeprefix("file://")) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
    tracked = run("git", "ls-tree", "-r", "--name-only", "HEAD", "django_distlock", cwd=ROOT)
    assert packed == set(tracked.split())


@pytest.mark.parametrize(
    ("requirement", "command"),
    [("mypy", ["mypy", "--strict"]), ("pyright[nodejs]", ["pyright", "--pythonpath", "{}"])],
    ids=["mypy", "pyright"],
)
def test_the_decorator_keeps_types(sources, tmp_path, requirement, command):
    python = environment(tmp_path, sources["wheel"], requirement)
    script = Path(shutil.copy(HERE / "typed.py", tmp_path))
    arguments = [part.format(python) for part in command]
    output = run(python, "-m", *arguments, script.name, cwd=tmp_path, check=False)
    found = {int(line) for line in re.findall(r"typed\.py:(\d+):.*\berror:", output)}
    lines = enumerate(script.read_text().splitlines(), 1)
    assert found == {number for number, line in lines if line.endswith("# refused")}, output
