import atexit
import gc
import os

# Python's last garbage collections take two fifths of a short process's time.
atexit.register(gc.freeze)

DISTLOCK_NODE = os.environ.get("TEST_NODE")
SECRET_KEY = "only-for-tests"
USE_TZ = True
TIME_ZONE = "UTC"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
INSTALLED_APPS = ["django_distlock", "tests.support.app"]

# What pytest-django's `db` uses. The `store` fixture swaps in real databases for one test.
DATABASES = {
    "default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"},
    "other": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"},
}
