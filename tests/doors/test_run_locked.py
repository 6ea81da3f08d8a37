import io

import pytest
from django.core.management import call_command

from django_distlock.models import Run
from django_distlock.testing import held
from tests.support.app.models import Counter
from tests.support.locks import state
from tests.support.waiting import TIMEOUT

pytestmark = pytest.mark.stores("postgres")


def test_the_commands_own_options_pass_through(project):
    done = project.manage("run_locked", "--name", "outer", "count", "--name", "x", "--by", "5")
    assert (done.returncode, done.stdout) == (0, "x is 5\n")
    assert (Run.objects.get().job, Run.objects.get().status) == ("outer", "succeeded")


def test_the_exit_code_is_the_commands(project):
    assert project.manage("run_locked", "--", "count", "--exit", "3").returncode == 3
    assert (Run.objects.get().job, Run.objects.get().status) == ("count", "failed")


def test_a_skip_is_quiet(project):
    with held("count"):
        done = project.manage("run_locked", "count")
        assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
        assert project.manage("run_locked", "--skip-exit-code", "9", "count").returncode == 9
    assert Counter.read() == 0


def test_a_mistake_does_not_use_up_the_tick(project):
    yearly = ("run_locked", "--once-per", "0 0 1 1 *")
    assert "Did you mean 'count'" in project.manage(*yearly, "--name", "count", "cuont").stderr
    assert project.manage(*yearly, "count", "--nonsense").returncode == 2
    assert "wait must be" in project.manage(*yearly, "--wait", "soon", "count").stderr
    assert [project.manage(*yearly, "count").stdout for _ in range(2)] == ["n is 1\n", ""]


def test_a_lost_lock_stops_the_command(project):
    done = project.manage("run_locked", "--max-hold", "1", "count", "--hang", "plainly")
    assert (done.returncode, Run.objects.get().status) == (75, "lost")


def test_a_command_that_will_not_stop_is_ended(project):
    done = project.manage("run_locked", "--max-hold", "1", "count", "--hang", "stubbornly")
    assert done.returncode == 75
    assert "did not stop" in done.stderr


def test_sigterm_leaves_a_record_and_frees_the_lock(project):
    process = project.start("django", "run_locked", "count", "--hang", "plainly")
    process.stdout.readline()
    process.terminate()
    assert process.wait(TIMEOUT) == 143
    assert (Run.objects.get().status, state("count")) == ("failed", None)
    assert "143" in Run.objects.get().reason


def test_the_lock_is_held_while_the_command_shuts_down(project):
    process = project.start("django", "run_locked", "count", "--hang=until-sigterm", "--exit=4")
    process.stdout.readline()
    process.terminate()
    assert process.stdout.readline() == "shutting down\n"
    assert state("count")
    process.communicate("\n", timeout=TIMEOUT)
    assert (process.returncode, state("count")) == (4, None)


def test_an_outage_exits_69(project, store):
    store.server.stop()
    assert project.manage("run_locked", "count").returncode == 69


def test_call_command(db):
    out = io.StringIO()
    call_command("run_locked", "count", "--by", "2", min_interval=60, stdout=out)
    assert out.getvalue() == "n is 2\n"


def test_system_checks_run_from_the_command_line_but_not_from_call_command(project, settings):
    mistake = {"DISTLOCK_RETENTION": "a while"}
    project.configure(**mistake)
    assert "System check identified some issues" in project.manage("run_locked", "count").stderr
    settings.DISTLOCK_RETENTION = mistake["DISTLOCK_RETENTION"]
    call_command("run_locked", "count", stdout=io.StringIO())
    assert Counter.read() == 1
