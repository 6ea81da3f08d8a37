"""Sending each tick of a schedule once, from any number of nodes. It does not need Celery."""
