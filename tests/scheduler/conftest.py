"""Real `distlock scheduler` processes, in a project that cannot import Celery.

site.jobs("
    @single_instance(name="job", schedule="1s")
    def job():
        note("began")                # site.notes("began") gives each one's pid, node and tick
        wait_for("finish")           # until site.set("finish")
")
scheduler = site.scheduler("node-1")
"""

import contextlib
import json
import os
import re
import signal
import textwrap
from types import SimpleNamespace

import psutil
import pytest

from django_distlock.jobs.ticks import to_micros
from django_distlock.models import BeatEntry, Call, Run
from django_distlock.runs import ledger
from django_distlock.scheduler.duties import schedule_id
from tests.support.waiting import wait_until

PRELUDE = """
import json, os, signal, subprocess, sys, time
from pathlib import Path
from django.conf import settings
from django_distlock import Lock, checkpoint, current_lease, current_run, single_instance
from tests.support.app.models import Counter

def note(what, **more):
    run = current_run()
    line = dict(what=what, pid=os.getpid(), node=run.node, tick=str(run.tick), job=run.job)
    with open("notes", "a") as file:
        file.write(json.dumps(line | more) + "\\n")

def wait_for(flag):
    while not Path(flag).exists():
        time.sleep(0.02)
"""
# Each node passes for a machine of its own, so that a dead holder's lease has to run out.
SETTINGS = """
import os, sys
sys.modules.update(dict.fromkeys(["celery", "kombu", "django_celery_beat"]))
from project_settings import *
INSTALLED_APPS = ["django_distlock", "tests.support.app", "site_app"]
DISTLOCK_NODE = os.environ["NODE"]
LOGGING = {
    "version": 1,
    "formatters": {"plain": {"format": "%(levelname)s %(message)s"}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "plain"}},
    "loggers": {"django_distlock": {"handlers": ["stderr"]}},
}
if not os.environ.get("SAME_HOST"):
    import django_distlock.backends.holder
    django_distlock.backends.holder.MACHINE = ""
"""
# Its one tick lasts for years, so that no test meets the next.
DUE = """
def due(**options):
    return lambda job: single_instance(name=job.__name__, schedule="3650d", **options)(job)
"""
ONE_TICK = """
@due({options})
def {name}():
    note("began")
    {body}
"""


def one_tick(site, **jobs):
    """Declare jobs, each with a body and perhaps options, whose tick is due."""
    parts = {name: (*value, "")[:2] for name, value in jobs.items()}
    site.due("".join(ONE_TICK.format(name=n, body=b, options=o) for n, (b, o) in parts.items()))


def statuses(job):
    return list(Run.objects.filter(job=job).order_by("pk").values_list("status", flat=True))


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def open_calls():
    """The job of each call that has yet to reach its last state."""
    ended = (Call.State.DONE, Call.State.FAILED)
    return sorted(Call.objects.exclude(state__in=ended).values_list("job", flat=True))


class Site:
    def __init__(self, project):
        self.project, self.folder = project, project.folder
        (self.folder / "site_app").mkdir()
        (self.folder / "site_app" / "__init__.py").touch()
        (self.folder / "site_settings.py").write_text(SETTINGS)
        for name in ("notes", "output"):
            (self.folder / name).touch()

    def jobs(self, source):
        (self.folder / "site_app" / "tasks.py").write_text(PRELUDE + textwrap.dedent(source))

    def manage(self, *args, node="node-1", same_host=False, **options):
        """Start a command. Its output, and its children's, goes to `output()`."""
        env = {"DJANGO_SETTINGS_MODULE": "site_settings", "NODE": node}
        env |= {"SAME_HOST": "1"} if same_host else {}
        with open(self.folder / "output", "a") as output:
            options = {"stdout": output, "stderr": output} | options
            return self.project.start("django", *args, env=env, **options)

    def scheduler(self, node="node-1", *args, **options):
        process = self.manage("distlock", "scheduler", *args, node=node, **options)
        wait_until(lambda: f"on {node} has" in self.output() or process.poll() is not None)
        assert process.returncode is None, self.output()
        return process

    def due(self, source):
        """Declare jobs with `@due(**options)`. Each has one tick, which has come."""
        self.jobs(DUE + textwrap.dedent(source))
        for name in re.findall(r"@due\(.*\n *(?:async )?def (\w+)", source):
            self.miss_ticks(name, days=11000)

    def once(self, *args, **options):
        process = self.manage("distlock", "scheduler", "--once", *args, **options)
        assert process.wait(60) == 0

    def miss_ticks(self, job, days=3):
        """Make it look as if no scheduler has run for some days. Call it before they start."""
        tick = to_micros(ledger.now()) - days * 86400 * 10**6
        BeatEntry.objects.create(id=schedule_id(job), name=job, tick=tick, seen_at=tick)

    def output(self):
        return (self.folder / "output").read_text()

    def notes(self, what):
        lines = map(json.loads, (self.folder / "notes").read_text().splitlines())
        return [SimpleNamespace(**line) for line in lines if what in (None, line["what"])]

    def set(self, flag):
        (self.folder / flag).touch()


@pytest.fixture
def site(project):
    site = Site(project)
    yield site
    print(site.output())
    for process in project.processes:
        if process.poll() is None:
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal.SIGSTOP)
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
    for note in site.notes(None):  # children that outlived their scheduler
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/{note.pid}/cwd") == str(site.folder):
                os.kill(note.pid, signal.SIGKILL)
