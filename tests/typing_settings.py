"""The settings under which mypy's Django plugin loads the models."""

INSTALLED_APPS = ["django_distlock"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}}
