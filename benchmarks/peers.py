"""Each library's lock, made once in a process and then reused, with a 30 s expiry if it has one."""

from functools import cache

from django.conf import settings

from django_distlock import Lock, Semaphore

OURS = "django-distlock"
OUR_PERMIT, KAZOOS_PERMIT = "our permit", "kazoo's permit"
LIMIT = 3


def _options():
    return settings.DISTLOCK["default"]["OPTIONS"]


@cache
def redis_client():
    import redis

    return redis.Redis.from_url(_options()["URL"], max_connections=2000)


@cache
def lock(library):
    name = f"{settings.DISTLOCK['default']['PREFIX']}-{library}"
    if library == "redis-py":
        return redis_client().lock(name, timeout=30)
    if library == "python-redis-lock":
        import redis_lock

        return redis_lock.Lock(redis_client(), name, expire=30)
    if library == "pottery":
        import pottery
        import redis

        masters = {redis.Redis.from_url(url) for url in _options()["URLS"]}
        return pottery.Redlock(key=name, masters=masters, auto_release_time=30)
    if library in ("kazoo", KAZOOS_PERMIT):
        from kazoo.client import KazooClient

        client = KazooClient(_options()["HOSTS"], timeout=30)
        client.start()
        if library == KAZOOS_PERMIT:
            return client.Semaphore(f"/{name}", max_leases=LIMIT)
        return client.Lock(f"/{name}")
    if library == "django-db-mutex":
        from db_mutex.db_mutex import db_mutex

        return db_mutex(name)
    if library == "django-pglock":
        import pglock

        return pglock.advisory(name)
    if library == OUR_PERMIT:
        return Semaphore(name, LIMIT)
    return Lock(name)
