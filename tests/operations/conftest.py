import io
import json
from weakref import WeakValueDictionary

import pytest
from django.core.management import call_command

from django_distlock.jobs import registry


@pytest.fixture
def distlock(store):
    """Run the command. What it printed is returned, and kept in `.output` if it fails."""

    def run(*args):
        out = io.StringIO()
        try:
            call_command("distlock", *args, stdout=out)
        finally:
            run.output = out.getvalue()
        return json.loads(run.output) if "--json" in args else run.output

    return run


@pytest.fixture(autouse=True)
def _own_jobs(monkeypatch):
    """Hide the jobs that test modules declare as they are imported."""
    monkeypatch.setattr(registry, "_declared", WeakValueDictionary())
