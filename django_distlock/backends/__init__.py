"""Backends give exclusion. Each process has one for each alias of DISTLOCK that it uses."""

from collections.abc import Callable
from dataclasses import replace

from django.core.signals import setting_changed
from django.dispatch import receiver
from django.utils.module_loading import import_string

from django_distlock import conf
from django_distlock.backends import memory
from django_distlock.backends.base import Backend
from django_distlock.db import private
from django_distlock.utils.aio import stop_threads
from django_distlock.utils.process import per_process
from django_distlock.utils.text import describe, digest

_backends: Callable[[], dict[str, Backend]] = per_process(dict)


def get_backend(alias: str = "default") -> Backend:
    if memory.blocks:
        return memory.blocks[-1].backend(alias)
    backends = _backends()
    return backends.get(alias) or backends.setdefault(alias, _build(conf.alias_config(alias)))


def is_loaded(alias: str) -> bool:
    return bool(memory.blocks) or alias in _backends()


def is_retired(backend: Backend) -> bool:
    """Whether the settings have changed since it was built, as they do in tests."""
    return backend not in _backends().values()


def reset() -> None:
    """Close every connection, and read the settings again at the next use."""
    while _backends():
        _backends().popitem()[1].close()
    private.close_all()
    stop_threads()


def _build(config: conf.AliasConfig) -> Backend:
    primary = _backend_class(config)(config)
    if config.fallback is None:
        return primary
    # Imported late, since it needs the models.
    from django_distlock.backends.fallback import FallbackBackend

    table = _fallback_config(config, conf.alias_config(config.fallback))
    return FallbackBackend(config, primary, _backend_class(table)(table))


def _fallback_config(config: conf.AliasConfig, table: conf.AliasConfig) -> conf.AliasConfig:
    if table.fallback:
        problem = f"leads on to {table.fallback!r}"
        if table.fallback == config.alias:
            problem = "leads back to itself"
    elif not issubclass(_backend_class(table), import_string(conf.DATABASE_BACKEND)):
        problem = "is not a database backend"
    else:
        # Rows of its own, apart from the locks that are taken on that alias directly.
        return replace(table, prefix=digest(table.prefix, config.prefix, config.alias))
    hint = f"Name an alias whose BACKEND is {conf.DATABASE_BACKEND!r} and that has no FALLBACK."
    raise conf.SettingError("E010", f"{config}['FALLBACK'] {problem}.", hint)


def _backend_class(config: conf.AliasConfig) -> type[Backend]:
    hint = f"Give a backend's dotted path, such as {conf.DATABASE_BACKEND!r}."
    try:
        cls = import_string(config.backend)
    except ImportError as error:
        problem = f"{config}['BACKEND'] cannot be imported: {describe(error)}."
        raise conf.SettingError("E002", problem, hint) from error
    if not (isinstance(cls, type) and issubclass(cls, Backend)):
        raise conf.SettingError("E002", f"{config}['BACKEND'] is not a lock backend.", hint)
    if issubclass(cls, memory.MemoryBackend):
        problem = f"{config}['BACKEND'] would let every process hold the same lock."
        raise conf.SettingError("E002", problem, "In a test, use testing.in_memory().")
    return cls


@receiver(setting_changed)
def _reset_on_change(setting: str, **kwargs: object) -> None:
    if setting in conf.NAMES or setting == "CACHES":
        reset()
