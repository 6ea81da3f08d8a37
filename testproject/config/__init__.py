import os
import sys

_answer = os.environ.get("SHOP_CELERY", "").strip().lower() or "yes"
if _answer not in ("yes", "no"):
    raise ValueError(f"SHOP_CELERY is {_answer!r}; choose yes or no.")
USE_CELERY = _answer == "yes"

if USE_CELERY:
    # Loaded with Django, so that @shared_task binds to this app.
    from .celery import app as celery_app  # noqa: F401
else:
    # As if Celery were not installed: `import celery` now fails. A real project needs no such line.
    sys.modules["celery"] = None  # type: ignore[assignment]
