"""Workers, beats and schedulers import each app's `tasks`, so all of them can start the chores."""

from shop import chores  # noqa: F401
