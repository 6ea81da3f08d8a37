"""Imports point down, and each optional library stays in its own corner."""

import ast
from pathlib import Path

import pytest

import django_distlock

PACKAGE = Path(django_distlock.__file__).parent
LAYERS = [
    {"errors", "signals"},
    {"utils"},
    {"conf"},
    {"db"},
    {"models", "migrations"},
    {"backends"},
    {"locks"},
    {"jobs"},
    {"runs"},
    {"operations"},
    {"scheduler"},
    {
        "decorator",
        "celery",
        "beat",
        "management",
        "admin",
        "prometheus",
        "urls",
        "views",
        "sending",
        "tasks",
        "testing",
        "third_party",
        "checks",
        "apps",
        "__init__",
    },
]
HEIGHT = {part: height for height, layer in enumerate(LAYERS) for part in layer}
CORNERS = {
    "redis": ("backends/redis/",),
    "django_redis": ("backends/redis/",),
    "kazoo": ("backends/zookeeper/",),
    "celery": ("beat/", "celery/", "tasks.py"),
    "django_celery_beat": ("beat/database.py", "beat/periodic_task.py"),
    "django.contrib": ("admin/", "views.py"),
    "prometheus_client": ("prometheus.py",),
}


def imports():
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                assert not getattr(node, "level", 0), f"{path} has a relative import"
                stem = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for name in node.names:
                    yield path.relative_to(PACKAGE).as_posix(), stem + name.name


def test_imports_point_down():
    upwards = [
        (file, name)
        for file, name in imports()
        if name.startswith("django_distlock.")
        and HEIGHT[name.split(".")[1]] > HEIGHT[file.split("/")[0].removesuffix(".py")]
    ]
    assert upwards == []


@pytest.mark.parametrize("library", CORNERS)
def test_an_optional_library_is_imported_in_one_corner(library):
    users = {file for file, name in imports() if f"{name}.".startswith(f"{library}.")}
    assert users
    assert [file for file in users if not file.startswith(CORNERS[library])] == []
