"""What the admin needs. Apart from tests.settings, so that all other tests run without it."""

from tests import settings

_CONTRIB = ("admin", "auth", "contenttypes", "messages", "sessions", "staticfiles")
ADMIN_SETTINGS = {
    "INSTALLED_APPS": [*settings.INSTALLED_APPS, *(f"django.contrib.{app}" for app in _CONTRIB)],
    "MIGRATION_MODULES": dict.fromkeys(_CONTRIB),  # their tables are made in one step
    "ALLOWED_HOSTS": ["testserver", "127.0.0.1"],
    "ROOT_URLCONF": "tests.urls",
    "STATIC_URL": "/static/",
    "MIDDLEWARE": [
        "django.contrib.sessions.middleware.SessionMiddleware",
        "django.middleware.csrf.CsrfViewMiddleware",
        "django.contrib.auth.middleware.AuthenticationMiddleware",
        "django.contrib.messages.middleware.MessageMiddleware",
    ],
    "TEMPLATES": [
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
    ],
}
