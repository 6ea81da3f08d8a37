"""No password in an exception reaches the ledger or the log."""

import logging
import re

import pytest

from django_distlock import single_instance
from django_distlock.models import Run
from django_distlock.utils import logs, text


def recorded(message):
    @single_instance
    def job():
        raise RuntimeError(message)

    with pytest.raises(RuntimeError):
        job()
    run = Run.objects.get()
    assert run.error.endswith(f"{run.reason}\n")
    return run.reason.removeprefix("RuntimeError: ")


@pytest.mark.parametrize(
    ("template", "secret"),
    [
        ("amqp://u:{}@h", "pa/ss"),
        ("amqp://u:{}@h:5672//", "12/p@s#s?:"),
        ("redis://:{}@h/0;redis://:{}@i/0", "a/b"),
        ("https://{}@h", "TOKEN"),
        ("cloning 'https://{}@h/a.git' failed", "TOKEN"),
        ("https://{}:@h", "TOKEN"),
        ("https://me@example.com:{}@h/", "pass"),
        ("GET /v1?page=2&api_key={}&x=1", "abc"),
        ("host=h password={} user=u", "'a b'"),
        ("Server=h;PWD={}", "{a;b}"),
        ("{{'user': 'u', 'password': {}}}", "'abc'"),
        ("Authorization: Bearer {}", "abc.def"),
    ],
)
def test_a_secret_is_blanked_by_its_form(db, template, secret):
    assert recorded(template.format(secret, secret)) == template.format("***", "***")


@pytest.mark.parametrize(
    "address",
    ["http://h:8000/@name", "https://h/a?to=me@example.com", "redis://h:6379/0 for me@example.com"],
)
def test_an_address_without_a_secret_is_kept(db, address):
    assert recorded(address) == address


def test_a_password_from_the_settings_is_blanked_wherever_it_is(db, settings):
    settings.CELERY_BROKER_URL = ["amqp://u:open%20sesame@h"]
    assert recorded("open sesame, or password=open sesame") == "***, or password=***"


@pytest.mark.parametrize(
    "logger",
    [
        logging.getLogger("django_distlock"),
        logs.BackgroundLogger(),
        logs.BackgroundLogger("django_distlock.child"),
    ],
)
@pytest.mark.parametrize("login", ["", "u:sesame@"])
def test_a_logged_traceback_is_blanked(caplog, logger, login):
    try:
        raise RuntimeError("no broker") from OSError("amqp://" + login + "h")
    except RuntimeError:
        logger.exception("It failed.")
    logs.flush(5)
    assert f"OSError: amqp://{login.replace('sesame', '***')}h" in caplog.text
    assert "RuntimeError: no broker" in caplog.text
    assert "sesame" not in caplog.text
    # An error tracker reads the exception itself, so it gets only one that holds no secret.
    assert bool(caplog.records[0].exc_info) == (not login)


@pytest.fixture
def searched(monkeypatch):
    """The length of each text that was searched for secrets."""
    lengths, find = [], re.finditer
    monkeypatch.setattr(re, "finditer", lambda *args: lengths.append(len(args[1])) or find(*args))
    return lengths


def test_a_huge_error_is_cut_before_it_is_searched(db, searched, caplog):
    @single_instance
    def job():
        raise RuntimeError("password=sesame " + "a:// " * 4_000_000 + "amqp://u:sesame@h")

    with pytest.raises(RuntimeError):
        job()
    run = Run.objects.get()
    assert 0 < max(searched) < 100_000
    assert run.reason.startswith("RuntimeError: password=*** a://")
    assert run.error.endswith("amqp://u:***@h\n")
    assert ("sesame" in caplog.text, len(caplog.text) < 100_000) == (False, True)


@pytest.mark.parametrize(
    "secret", ["amqp://u:QQQQQQ@h", "Authorization: Bearer " + "Q" * 4000], ids=["url", "token"]
)
def test_no_part_of_a_secret_is_left_at_the_cut(secret):
    for cut in (text._LONGEST_TEXT, text._LONGEST_TEXT + text._CUT_SECRET):
        for inside in (1, 5, 11, len(secret) - 30, len(secret) - 11, len(secret) - 3):
            near, far = ("- " * cut)[: cut - inside - 1], "- " * cut
            assert "Q" not in text.scrub_end(f"{far}{secret} {near}")
            assert "Q" not in text.describe(RuntimeError(f"{near} {secret} {far}"))


def test_a_huge_error_keeps_its_type_however_little_is_left():
    assert text.describe(RuntimeError("password=" + "Q" * 100_000)).startswith("RuntimeError")
