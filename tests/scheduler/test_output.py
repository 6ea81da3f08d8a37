"""`keep_output=True`."""

import subprocess

import pytest

from django_distlock import single_instance
from django_distlock.models import Run
from tests.scheduler.conftest import one_tick, statuses
from tests.support.waiting import wait_until

KEEP = "keep_output=True"


@pytest.mark.each_vendor
def test_the_end_of_any_output_is_kept(site):
    site.project.env["PYTHONUTF8"] = "1"
    one_tick(
        site,
        streams=("print('out'); print('err', file=sys.stderr); os.system('echo program')", KEEP),
        killed=("print('last words'); os.kill(os.getpid(), signal.SIGKILL)", KEEP),
        huge=("print('é' * 3_000_000 + 'end')", KEEP),
        binary=(r"os.write(1, b'a\xff\x00b\xf0\x9f\x98\x80')", KEEP),
        secret=("print('redis://user:' + 'hunter2' + '@cache/0')", KEEP),
        not_kept=("print('only printed')",),
    )
    with (site.folder / "stdout").open("ab") as stdout:
        site.once(same_host=True, stdout=stdout)
    kept = dict(Run.objects.values_list("job", "output"))
    assert kept["streams"] == "out\nerr\nprogram\n"
    assert (kept["killed"], statuses("killed")) == ("last words\n", ["crashed"])
    assert kept["huge"] == "é" * 19_996 + "end\n"
    assert kept["binary"].startswith("a\ufffd")
    assert kept["binary"].endswith("b\U0001f600")
    assert kept["secret"] == "redis://user:***@cache/0\n"
    assert not kept["not_kept"]
    printed = (site.folder / "stdout").read_bytes()
    assert all(text in printed for text in (b"last words", b"a\xff\x00b", b"only printed"))


@pytest.mark.stores("postgres")
def test_a_job_is_not_blocked_when_nobody_reads_the_schedulers_output(site):
    one_tick(site, job=("print('x' * 20_000_000 + 'end')", KEEP))
    site.manage("distlock", "scheduler", stdout=subprocess.PIPE)
    wait_until(lambda: Run.objects.filter(status="succeeded", output__endswith="xend\n").exists())


def test_it_needs_the_ledger():
    with pytest.raises(ValueError, match="keep_output need the ledger"):
        single_instance(name="job", keep_output=True, audit=False)(lambda: None)
