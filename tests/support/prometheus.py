"""A Prometheus server, and its `promtool`."""

import json
import subprocess
from importlib.resources import files
from urllib.request import ProxyHandler, build_opener

import pytest

from .servers import HOST, NOT_INSTALLED, Server, find_program, is_installed

RULES = files("django_distlock") / "alerts.yml"


class Prometheus(Server):
    """Write prometheus.yml in its `folder` before you start it."""

    programs = ("prometheus", "promtool")
    driver = "yaml"
    packages = "prometheus"

    def command(self):
        return [
            "prometheus",
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            f"--web.listen-address={HOST}:{self.port}",
        ]

    def ping(self):
        self.api("targets")

    def api(self, path):
        url = f"http://{HOST}:{self.port}/api/v1/{path}"
        with build_opener(ProxyHandler({})).open(url, timeout=10) as response:
            return json.load(response)["data"]

    def alerts(self):
        """The labels of the alerts that are firing or pending, each with its state."""
        return [each["labels"] | {"state": each["state"]} for each in self.api("alerts")["alerts"]]


def skip_unless_installed():
    if not is_installed(Prometheus):
        pytest.skip(f"Prometheus {NOT_INSTALLED} sudo apt-get install {Prometheus.packages}")


def promtool(*args):
    skip_unless_installed()
    command = [find_program("promtool"), *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
