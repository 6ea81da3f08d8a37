"""Loading the jobs of a scheduler, which must not start without some of them."""

import logging

from django_distlock import conf
from django_distlock.errors import LockUnavailable
from django_distlock.jobs import registry
from django_distlock.scheduler import housekeeping
from django_distlock.utils.text import describe

logger = logging.getLogger("django_distlock")


def load_jobs() -> None:
    """Declare the project's jobs. If a module is broken, record that and raise ValueError.

    The record stays until the first heartbeat of a scheduler that starts later.
    """
    errors = registry.autodiscover()
    for module, error in errors.items():
        if registry.is_for_another_queue(module, error):
            logger.warning("%s is left out, since it needs a queue: %s", module, describe(error))
    if broken := registry.broken_modules(errors):
        text = "\n".join(f"A scheduler on {conf.node()} cannot import {each}" for each in broken)
        try:
            housekeeping.rows(lambda rows: rows.update(import_errors=text))
        except LockUnavailable as error:
            text += f"\nThis could not be recorded: {error}"
        raise ValueError(text)
