"""A minute of torture, and the proof that its checker can fail."""

import re
import shutil

import pytest

from tests.support.project import Project
from tests.support.rabbitmq import RabbitMQ
from tests.support.servers import NOT_INSTALLED, Postgres, Redis, is_installed

pytestmark = [pytest.mark.timeout(420), pytest.mark.xdist_group("torture")]


@pytest.fixture
def torture(tmp_path):
    for kind in (Postgres, Redis, RabbitMQ):
        if not is_installed(kind):
            pytest.skip(f"{kind.__name__} {NOT_INSTALLED} sudo apt-get install {kind.packages}")
    project = Project(tmp_path, {})
    yield lambda *args: project.run("tests.torture", "--seed", 1, *args, timeout=400)
    project.close()


def test_a_minute_of_faults_breaks_no_promise(torture):
    # A killed RabbitMQ can take the whole minute to come back.
    done = torture("redis+table", "--seconds", 60, "--without", "kill broker")
    assert done.returncode == 0, done.stdout + done.stderr
    for counted in ("faults", "sales", "ticks"):
        assert int(re.search(rf"([\d,]+) {counted}", done.stdout)[1].replace(",", "")) > 20


@pytest.mark.parametrize(
    ("safeguard", "arguments", "found"),
    [
        ("renewal", ("redis", "--faults", 0), "a lease was lost with no fault"),
        ("owner-check", ("redis", "--only", "clock", "--faults", 12), "two holders"),
        ("pause", ("redis+table", "--faults", 0), "two holders"),
    ],
)
def test_the_checker_finds_a_missing_safeguard(torture, safeguard, arguments, found):
    done = torture("--sabotage", safeguard, *arguments)
    assert done.returncode == 1
    assert found in done.stdout, done.stdout + done.stderr
    shutil.rmtree(done.stdout.split()[-1])  # the history that it kept
