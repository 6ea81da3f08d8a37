from celery.backends.redis import RedisBackend


class Results(RedisBackend):
    def mark_as_retry(self, *args, **kwargs):
        """Celery stores RETRY after it has sent the retry, and can overwrite its result."""
