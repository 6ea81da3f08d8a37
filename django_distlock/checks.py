"""System checks. None of them opens a connection unless `--deploy` is given."""

from collections.abc import Callable, Iterator

from django.conf import settings
from django.core import checks

from django_distlock import conf
from django_distlock.backends import get_backend
from django_distlock.common.text import suggestion
from django_distlock.db.private import check_supported


@checks.register("distlock")
def check_settings(**kwargs: object) -> list[checks.CheckMessage]:
    return [
        *_reported(lambda: check_supported(conf.ledger_database())),
        *_reported(conf.node),
        *_reported(conf.retention),
        *_misspelt_settings(),
        *(_reported(conf.aliases) or _check_aliases()),
    ]


@checks.register("distlock", deploy=True)
def check_servers(**kwargs: object) -> list[checks.CheckMessage]:
    if any(message.is_serious() for message in check_settings()):
        return []
    return [message for alias in conf.aliases() for message in get_backend(alias).check_server()]


def _check_aliases() -> Iterator[checks.CheckMessage]:
    for alias in conf.aliases():
        yield from _reported(get_backend, alias) or get_backend(alias).check()


def _misspelt_settings() -> Iterator[checks.CheckMessage]:
    for name in dir(settings):
        if name.startswith("DISTLOCK") and name not in conf.NAMES:
            hint = suggestion(name, conf.NAMES)
            yield checks.Warning(f"{name} is not a setting.", hint, id="django_distlock.W001")


def _reported(parse: Callable[..., object], *args: str) -> list[checks.CheckMessage]:
    try:
        parse(*args)
    except conf.SettingError as error:
        return [checks.Error(error.problem, error.hint, id=f"django_distlock.{error.check_id}")]
    return []
