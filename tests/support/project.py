"""A settings module on disk, for programs that start from a command line."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys

from .waiting import TIMEOUT

# Popen's options for a process that `os.killpg` can end with its children. Not a session where that
# can be avoided: Linux shares the CPU equally between sessions, so a few starting processes would
# starve all the servers and nodes in pytest's.
OWN_GROUP = {"process_group": 0} if sys.version_info >= (3, 11) else {"start_new_session": True}


class Project:
    def __init__(self, folder, settings):
        self.folder = folder
        self.processes = []
        self._settings = {}
        self.configure(**settings)
        self.env = os.environ | {
            "DJANGO_SETTINGS_MODULE": "project_settings",
            "PYTEST_ADDOPTS": "",  # tox puts options there that only our conftest.py knows
            "PYTHONPATH": os.pathsep.join([str(folder), os.environ["PYTHONPATH"]]),
        }

    def configure(self, **settings):
        """Change the settings of the processes that start from now on."""
        self._settings |= settings
        lines = [f"{name} = {value!r}\n" for name, value in self._settings.items()]
        source = "".join(["from tests.settings import *\n", *lines])
        (self.folder / "project_settings.py").write_text(source)
        shutil.rmtree(self.folder / "__pycache__", ignore_errors=True)

    def start(self, module, *args, env=None, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = subprocess.Popen(
            [sys.executable, "-m", module, *map(str, args)],
            env=self.env | (env or {}),
            cwd=self.folder,
            text=True,
            **OWN_GROUP | pipes | options,
        )
        self.processes.append(process)
        return process

    def run(self, module, *args, input=None, timeout=TIMEOUT):
        process = self.start(module, *args)
        out, err = process.communicate(input, timeout=timeout)
        return subprocess.CompletedProcess(args, process.returncode, out, err)

    def manage(self, *args, **options):
        return self.run("django", *args, **options)

    def close(self):
        for process in self.processes:
            with process, contextlib.suppress(ProcessLookupError):
                if process.returncode is None:
                    os.killpg(process.pid, signal.SIGKILL)
