"""No password in an exception reaches the ledger or the log."""

import logging

import pytest

from django_distlock import single_instance
from django_distlock.models import Run
from django_distlock.utils import logs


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
    "text",
    ["http://h:8000/@name", "https://h/a?to=me@example.com", "redis://h:6379/0 for me@example.com"],
)
def test_an_address_without_a_secret_is_kept(db, text):
    assert recorded(text) == text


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
