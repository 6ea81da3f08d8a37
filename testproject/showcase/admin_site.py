"""The shop's admin on loopback, with busy nodes behind it."""

import logging
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from django.contrib.auth.models import User
from django.core.servers.basehttp import ThreadedWSGIServer, WSGIRequestHandler
from django.core.wsgi import get_wsgi_application

from shop import chores

from .cluster import Cluster, ClusterError
from .servers import HOST, Server
from .story import NODES

CHORE_SECONDS = 2


def serve(server: Server | None, *, port: int) -> NoReturn:
    """Run until a signal arrives or a node dies."""
    password = secrets.token_hex(8)
    User.objects.create_superuser("admin", password=password)
    with Cluster() as cluster, _web_server(port) as url:
        if server:
            cluster.start_server(server)
            print(f"Started {server.name} on {server.address} for the locks.")
        print(f"Starting {len(NODES)} nodes, each a Celery worker and beat, on SQLite.")
        for node in NODES:
            # Threads, because the export and its waiter would each take up a whole solo worker.
            cluster.start(node, "threads", "--concurrency=4", "--include=shop.chores")
        cluster.wait_until(cluster.ready, "the nodes to start")
        for _ in ("holder", "waiter"):
            chores.export_orders.delay()

        print(f"\n  Admin:     {url}\n  Username:  admin\n  Password:  {password}\n")
        print("export_orders hangs with its lock: force-release it under Live locks.")
        print("Ctrl-C stops everything.")
        while True:
            chores.sync_stock.delay()
            chores.rebuild_search_index.delay()
            due = time.monotonic() + CHORE_SECONDS
            cluster.wait_until(lambda due=due: time.monotonic() > due, "the next chores")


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
