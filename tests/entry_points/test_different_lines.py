"""Two cron lines with one command and no --name are one job only if their arguments agree."""

import io

import pytest
from django.core.management import CommandError, call_command

from django_distlock.models import Run
from tests.support.app.models import Counter

pytestmark = pytest.mark.stores("sqlite")

ONCE = ("--once-per", "36500d")
SALES, STOCK = ("count", "--name", "sales"), ("count", "--name", "stock")


def run_locked(*args):
    out = io.StringIO()
    call_command("run_locked", *args, stdout=out, stderr=out)
    return out.getvalue()


def test_the_second_line_of_a_tick_fails_and_names_the_fixes(project):
    run_locked(*ONCE, *SALES)
    second = project.manage("run_locked", *ONCE, *STOCK)
    assert (second.returncode, second.stdout) == (1, "")
    assert "other arguments" in second.stderr
    assert "its own --name" in second.stderr
    assert "Traceback" not in second.stderr
    assert [run.status for run in Run.objects.order_by("pk")] == ["succeeded", "failed"]


@pytest.mark.parametrize("rule", [("--min-interval", "1h"), (*ONCE, "--recover", "1")])
def test_so_it_does_with_min_interval_or_recover(store, rule):
    run_locked(*rule, *SALES)
    with pytest.raises(CommandError, match="other arguments"):
        run_locked(*rule, *STOCK)
    assert Counter.read("stock") == 0


@pytest.mark.parametrize(("name", "output"), [("stock", "stock is 1\n"), ("sales", "")])
def test_a_name_says_whether_they_are_one_job(store, name, output):
    run_locked(*ONCE, "--name", "sales", *SALES)
    assert run_locked(*ONCE, "--name", name, *STOCK) == output


def test_djangos_own_options_do_not_make_two_lines_differ(store):
    run_locked(*ONCE, *SALES)
    spellings = ["-v 2", "-v0", "--verbosity=3", "--settings tests.settings", "--pythonpath=."]
    spellings += ["--traceback --no-color", "--force-color", "--skip-checks"]
    for options in spellings:
        assert run_locked(*ONCE, *SALES, *options.split()) == ""
    assert Run.objects.filter(status="skipped").count() == len(spellings)
