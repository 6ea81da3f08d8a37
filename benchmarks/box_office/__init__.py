"""The sale as Celery tasks: ours as docs/selling.md writes it, and one under a peer."""
