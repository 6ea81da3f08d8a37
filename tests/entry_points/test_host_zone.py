"""`run_locked` on a host whose time zone is not TIME_ZONE."""

from io import StringIO

import pytest
from django.core.management import call_command

from tests.support.waiting import TIMEOUT


@pytest.mark.stores("sqlite")
def test_it_warns_with_the_line_to_write_and_still_runs(project):
    project.configure(TIME_ZONE="America/Lima")
    line = ("run_locked", "--once-per", "0 9-17 * * *", "count")
    process = project.start("django", *line, env={"TZ": "UTC"})
    out, err = process.communicate(timeout=TIMEOUT)
    assert (process.returncode, out) == (0, "n is 1\n")
    assert "America/Lima" in err
    assert "--once-per 'CRON_TZ=UTC 0 9-17 * * *'" in err


@pytest.mark.parametrize(
    ("host", "ours", "line", "warns"),
    [
        ("UTC", "America/Lima", "0 3 * * *", True),
        ("UTC", "America/Lima", "0 * * * mon", True),
        ("UTC", "Europe/London", "0 3 * * *", True),  # in summer only
        ("UTC", "Asia/Kolkata", "0 * * * *", True),
        ("UTC", "America/Lima", "CRON_TZ=UTC 0 9-17 * * *", False),
        ("UTC", "America/Lima", "0 * * * *", False),
        ("UTC", "America/Lima", "1d", False),
        ("Europe/Berlin", "Europe/Paris", "0 3 * * *", False),
    ],
)
def test_it_warns_only_if_the_zone_moves_the_line(
    db, settings, monkeypatch, host, ours, line, warns
):
    settings.TIME_ZONE = ours
    monkeypatch.setenv("CRON_TZ", host)
    err = StringIO()
    call_command("run_locked", "count", once_per=line, stdout=StringIO(), stderr=err)
    assert bool(err.getvalue()) == warns
