"""The shop's admin on loopback, with busy nodes behind it."""

import logging
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from django.contrib.auth.models import User
from django.core.servers.basehttp import ThreadedWSGIServer, WSGIRequestHandler
from django.core.wsgi import get_wsgi_application

from config import USE_CELERY
from shop import chores

from .cluster import Cluster, ClusterError
from .servers import HOST, Server
from .story import sign_customers_up

CHORE_SECONDS = 2


def serve(server: Server | None, *, port: int) -> NoReturn:
    """Run until a signal arrives. The site outlives the nodes and the lock server."""
    password = secrets.token_hex(8)
    User.objects.create_superuser("admin", password=password)
    with Cluster() as cluster, _web_server(port) as url:
        # Threads, because the export and its waiter would each take up a whole solo worker.
        cluster.start(server, "threads", "--concurrency=4", "--include=shop.chores")
        print(f"\n  Admin:     {url}\n  Username:  admin\n  Password:  {password}\n")
        sign_customers_up()
        print("Each customer has a report under Schedules. One fails at first, and is retried.")
        if USE_CELERY:
            for _ in ("holder", "waiter"):
                chores.export_orders.delay()
            print("export_orders hangs with its lock: force-release it under Live locks.")
        print("Or kill a process, and see what the admin shows:")
        for name, pid in cluster.pids().items():
            print(f"  kill -9 {pid:<8} # {name}")
        print("Ctrl-C stops everything.")
        while True:
            if USE_CELERY:
                chores.sync_stock.delay()
                chores.rebuild_search_index.delay()
            cluster.report_deaths(CHORE_SECONDS)


@contextmanager
def _web_server(port: int) -> Iterator[str]:
    try:
        web = ThreadedWSGIServer((HOST, port), WSGIRequestHandler, allow_reuse_address=True)
    except OSError as error:
        raise ClusterError(f"Cannot serve on port {port}: {error.strerror}.") from error
    web.set_app(get_wsgi_application())
    # Keep the password on screen, yet show a page's traceback, which Django hides without DEBUG.
    logging.getLogger("django.server").setLevel(logging.ERROR)
    errors = logging.StreamHandler()
    errors.setLevel(logging.ERROR)
    logging.getLogger("django.request").addHandler(errors)
    with web:
        threading.Thread(target=web.serve_forever, daemon=True).start()
        try:
            yield f"http://{HOST}:{web.server_port}/"
        finally:
            web.shutdown()
