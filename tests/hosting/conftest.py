"""Each node and program of these tests is a site that has every `django.contrib` app."""

import pkgutil
from ctypes.util import find_library

import pytest
from django import contrib

from tests import settings
from tests.admin.settings import ADMIN_SETTINGS

_HAS_GIS_LIBRARIES = find_library("gdal") and find_library("geos_c")
_APPS = [
    app.name
    for app in pkgutil.iter_modules(contrib.__path__)
    if app.name != "gis" or _HAS_GIS_LIBRARIES
]
CONTRIB_SETTINGS = {
    "INSTALLED_APPS": [*settings.INSTALLED_APPS, *(f"django.contrib.{app}" for app in _APPS)],
    **{name: ADMIN_SETTINGS[name] for name in ("STATIC_URL", "MIDDLEWARE", "TEMPLATES")},
}


@pytest.fixture
def node(node):
    def start(*args, settings=None, **options):
        return node(*args, settings=CONTRIB_SETTINGS | (settings or {}), **options)

    return start


@pytest.fixture
def project(project):
    project.configure(**CONTRIB_SETTINGS)
    return project
