"""The shop's settings. All nodes share them; the environment says what differs.

SHOP_BACKEND          where the locks live: database (default), redis or zookeeper
SHOP_CELERY           yes (default), or no to run on `manage.py distlock scheduler` alone
SHOP_LOCK_SERVER      host:port of that Redis or ZooKeeper (default: its usual port on this host)
SHOP_METRICS_TOKEN    the token that opens /distlock/metrics (default: none, so only staff can)
SHOP_STATE_DIR        where the database, broker and cache live (default: in the temp folder)
SHOP_NODE             this node's name (default: the host name)
SHOP_WARM_UP_SECONDS  how often the cache is warmed (default: 8)
"""

import os
import socket
import tempfile
from pathlib import Path
from typing import Any

from django.core.exceptions import ImproperlyConfigured

STATE_DIR = Path(os.environ.get("SHOP_STATE_DIR") or Path(tempfile.gettempdir(), "distlock-shop"))
STATE_DIR.mkdir(mode=0o700, parents=True, exist_ok=True)
# A crashed tick is recovered only until the next one starts, so a tick must leave time for two
# runs. Each can take seconds to start on a busy machine.
WARM_UP_SECONDS = int(os.environ.get("SHOP_WARM_UP_SECONDS") or 8)
LOCK_BACKEND = os.environ.get("SHOP_BACKEND", "").strip().lower() or "database"
LOCK_SERVER = os.environ.get("SHOP_LOCK_SERVER")

SECRET_KEY = "for the demo only"
TIME_ZONE = "UTC"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
INSTALLED_APPS = [
    "django_distlock",
    "shop",
    "showcase",  # only for the demo, which uses it to aim its kills
    # The rest, and the settings down to DATABASES, are only for the admin.
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
]
ALLOWED_HOSTS = ["127.0.0.1", "localhost"]
ROOT_URLCONF = "config.urls"
STATIC_URL = "static/"
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]

DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": STATE_DIR / "shop.sqlite3",
        # Several processes write: make them queue instead of failing with "database is locked".
        "OPTIONS": {
            "init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL",
            "transaction_mode": "IMMEDIATE",
            "timeout": 30,
        },
    }
}
CACHES: dict[str, dict[str, Any]] = {
    "default": {
        "BACKEND": "django.core.cache.backends.filebased.FileBasedCache",
        "LOCATION": STATE_DIR / "cache",
    }
}

# Optional. The nodes share one host here, so they need names of their own.
DISTLOCK_NODE = os.environ.get("SHOP_NODE") or socket.gethostname()
# Optional. Prometheus sends it to /distlock/metrics.
DISTLOCK_METRICS_TOKEN = os.environ.get("SHOP_METRICS_TOKEN")

# A real project keeps one of these three. The shop's code is the same with each.
DISTLOCK: dict[str, dict[str, Any]]
if LOCK_BACKEND == "database":
    DISTLOCK = {
        "default": {
            "BACKEND": "django_distlock.backends.database.DatabaseBackend",
            "LEASE": 10,
        }
    }
elif LOCK_BACKEND == "redis":
    # A Redis database of their own: clearing a cache that shared it would free every lock.
    CACHES["locks"] = {
        "BACKEND": "django_redis.cache.RedisCache",
        "LOCATION": f"redis://{LOCK_SERVER or '127.0.0.1:6379'}/1",
    }
    DISTLOCK = {
        "default": {
            "BACKEND": "django_distlock.backends.redis.RedisBackend",
            "OPTIONS": {"CACHE": "locks"},
            "LEASE": 10,
        }
    }
elif LOCK_BACKEND == "zookeeper":
    DISTLOCK = {
        "default": {
            "BACKEND": "django_distlock.backends.zookeeper.ZooKeeperBackend",
            "OPTIONS": {"HOSTS": LOCK_SERVER or "127.0.0.1:2181"},
            "LEASE": 10,  # the session timeout to ask the server for
        }
    }
else:
    raise ImproperlyConfigured(
        f"SHOP_BACKEND is {LOCK_BACKEND!r}; choose database, redis or zookeeper."
    )

# A broker without a server. This transport takes each message in one write transaction; the
# filesystem one shows a file before writing it, so a quick worker can lose the message.
BROKER_FILE = STATE_DIR / "broker.sqlite3"
CELERY_BROKER_URL = f"sqla+sqlite:///{BROKER_FILE}?timeout=30"
CELERY_TASK_IGNORE_RESULT = True
CELERY_WORKER_PREFETCH_MULTIPLIER = 1
# A queue of its own, so that a rush of buyers does not hold up the warm-up.
CELERY_TASK_QUEUES: dict[str, dict[str, str]] = {
    name: {"exchange": name, "routing_key": name} for name in ("celery", "tickets")
}
CELERY_TASK_ROUTES = {"shop.tasks.sell_*": {"queue": "tickets"}}
CELERY_TIMEZONE = TIME_ZONE
# It fires each task that has a `schedule`, and sends the message of a crashed run again.
CELERY_BEAT_SCHEDULER = "django_distlock.beat.Scheduler"
