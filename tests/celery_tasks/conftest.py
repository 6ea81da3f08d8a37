import pytest
from django.test import override_settings

from .scene import Scene


@pytest.fixture
def scene(store, tmp_path):
    scene = Scene(tmp_path)
    yield scene
    scene.gate.set()


@pytest.fixture
def cluster(workers, store):
    """The module's workers, whose locks this process then shares."""
    start = {worker: len(worker.log.read_text()) for worker in workers.workers}
    with override_settings(DISTLOCK=workers.locks):
        yield workers
    workers.relay.heal()
    for worker, offset in start.items():
        print(worker.log.read_text()[offset:])
