from tests.scheduler.conftest import site  # noqa: F401
