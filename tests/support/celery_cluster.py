"""Real Celery workers and beats, each a process of a Project."""

import subprocess

from .servers import HOST
from .waiting import wait_until

_QUIET = ("--without-gossip", "--without-mingle", "--without-heartbeat")


def redis_broker(port):
    return {
        "CELERY_BROKER_URL": f"redis://{HOST}:{port}/2",
        "CELERY_RESULT_BACKEND": f"redis://{HOST}:{port}/3",
    }


def start_worker(project, name, *options, **keywords):
    return _start(project, name, "worker", f"--hostname={name}", *_QUIET, *options, **keywords)


def start_beat(project, name, scheduler="django_distlock.beat.Scheduler", **keywords):
    return _start(project, name, "beat", f"--scheduler={scheduler}", **keywords)


def wait_until_ready(*processes):
    for process in processes:
        wait_until(lambda process=process: _is_ready(process), timeout=90)


def _start(project, name, role, *options, env=None):
    """A Popen whose `log` is the path of its output."""
    log = project.folder / f"{name}.log"
    with log.open("w") as output:
        process = project.start(
            "celery",
            *("-A", "tests.support.celery_app", role, "-l", "INFO", *options),
            env={"TEST_NODE": name, **(env or {})},
            stdout=output,
            stderr=subprocess.STDOUT,
        )
    process.log = log
    return process


def _is_ready(process):
    text = process.log.read_text()
    assert process.poll() is None, text
    return " ready." in text or "beat: Starting" in text
