"""The released package ("old") beside this one ("new"), on one store.

`old()` starts a process of the release, which takes calls as a `node()` does. Give it only
functions of `program.py`: the other helpers import internals, which the release may not have.
"""

import compileall
import io
import os
import pickle
import shutil
import subprocess
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.waiting import TIMEOUT

from . import program

RELEASE = "89d8a4b"


class OldNode:
    name = "old"

    def __init__(self, project, env):
        self.process = project.start(
            program.__name__, env=env | {"TEST_NODE": self.name}, stderr=None
        )
        self._calls = ThreadPoolExecutor(1)

    def call(self, function, /, *args, **kwargs):
        return self.start_on_main_thread(function, *args, **kwargs).result(TIMEOUT)

    def start_on_main_thread(self, function, /, *args, **kwargs):
        return self._calls.submit(self._exchange, (function, args, kwargs))

    def kill(self):
        self.process.kill()
        self._calls.shutdown()

    def _exchange(self, call):
        self.process.stdin.buffer.write(pickle.dumps(call))
        self.process.stdin.buffer.flush()
        value, trace = pickle.load(self.process.stdout.buffer)
        assert trace is None, f"The release raised:\n{trace}"
        return value


@pytest.fixture(scope="session")
def release_folder(pytestconfig, tmp_path_factory):
    def git(*args):
        return subprocess.run(["git", *args], cwd=pytestconfig.rootpath, capture_output=True)

    if not shutil.which("git") or git("cat-file", "-e", f"{RELEASE}:./django_distlock").returncode:
        pytest.skip(f"The git history is absent, and with it the released commit {RELEASE}.")
    archive = git("archive", "--format=zip", RELEASE, "django_distlock")
    assert archive.returncode == 0, archive.stderr
    folder = tmp_path_factory.mktemp("release")
    with zipfile.ZipFile(io.BytesIO(archive.stdout)) as files:
        files.extractall(folder)
    compileall.compile_dir(folder, quiet=1)  # once, even under PYTHONDONTWRITEBYTECODE
    return folder


@pytest.fixture
def old_env(release_folder, project):
    """The variables that make a process of `project` import the release."""
    project.configure(INSTALLED_APPS=["django_distlock"])
    return {"PYTHONPATH": os.pathsep.join([str(release_folder), project.env["PYTHONPATH"]])}


@pytest.fixture
def old(release_folder, project, old_env):
    nodes = []

    def start():
        nodes.append(OldNode(project, old_env))
        return nodes[-1]

    yield start
    try:
        for node in nodes:
            assert node.call(program.package_folders) == [str(release_folder)]
    finally:
        for node in nodes:
            node.kill()
