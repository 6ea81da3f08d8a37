"""The start of a scheduler, a standby or a cron line, in a fork that has these modules loaded."""

import os
import sys
from contextlib import ExitStack

import tests.support.preload  # noqa: F401 (first, since it sets Django up)

# isort: split
from django.core.management import execute_from_command_line
from django.test import override_settings

import django_distlock.celery.starter
import django_distlock.management.commands.distlock
import django_distlock.management.commands.run_locked  # noqa: F401
from tests.support.stores import use_settings

from . import actors

_until_exit = ExitStack()
_until_exit.itself = _until_exit  # or Python would undo the settings as it shuts down


def main(folder, settings, broker, command):
    os.chdir(folder)
    apps = ["django_distlock", "tests.support.app", "tests.torture"]
    _until_exit.enter_context(use_settings(settings))
    _until_exit.enter_context(override_settings(INSTALLED_APPS=apps))  # whose ready() reads those
    if broker:
        actors.configure_celery(os.path.dirname(folder), broker)
        actors.declare_newsletter()
    sys.argv = ["manage.py", *command]
    execute_from_command_line()
