import io
import json

import pytest
from django.core.management import call_command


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
