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
from django.utils import timezone

from django_distlock import add_schedule
from django_distlock.models import Run
from shop import chores

from .cluster import Cluster, ClusterError
from .servers import HOST, Server
from .story import sign_customers_up

THINGS_TO_TRY = """\
Things to try:
  sync_stock            fails for one supplier: run it again, or dismiss the failure
  export_orders         hangs, and a call waits behind it: force-release it under Live locks
  send_newsletter       has failed, and waits for its retry: cancel that call
  rebuild_search_index  works: run it now, pause it, or pin it to a node
  send_report           has a schedule for each customer: change one under Schedules"""


def serve(server: Server | None, *, port: int) -> NoReturn:
    """Run until a signal arrives. The site outlives the nodes and the lock server."""
    password = secrets.token_hex(8)
    User.objects.create_superuser("admin", password=password)
    with Cluster() as cluster, _web_server(port) as url:
        # Threads, because the export and its waiter would each take up a whole solo worker.
        cluster.start(server, "threads", "--concurrency=4")
        sign_customers_up()
        _start_chores(cluster)
        print(f"\n  Admin:     {url}\n  Username:  admin\n  Password:  {password}\n")
        print(THINGS_TO_TRY)
        print("Or kill a process, and see what the admin shows:")
        for name, pid in cluster.pids().items():
            print(f"  kill -9 {pid:<8} # {name}")
        print("Ctrl-C stops everything.")
        cluster.report_deaths()


def _start_chores(cluster: Cluster) -> None:
    """Each starts now, and comes back later, so an action can be tried more than once."""
    now = timezone.now()
    for name in chores.SUPPLIERS:
        add_schedule(f"first-stock:{name}", chores.sync_stock, now, args=[name])
    add_schedule("first-newsletter", chores.send_newsletter, now)
    add_schedule("search-index", chores.rebuild_search_index, "15s")

    # A quick export comes first, so that the admin knows how long one should take.
    exports = Run.objects.filter(job="shop.chores.export_orders")
    add_schedule("first-export", chores.export_orders, now)
    cluster.wait_until(exports.filter(status=Run.Status.SUCCEEDED).exists, "an export")
    add_schedule("first-full-export", chores.export_orders, timezone.now(), args=[True])
    cluster.wait_until(exports.filter(status=Run.Status.RUNNING).exists, "the export that hangs")
    add_schedule("second-export", chores.export_orders, timezone.now())

    for name in chores.SUPPLIERS:
        add_schedule(f"stock:{name}", chores.sync_stock, "5m", args=[name])
    add_schedule("newsletter", chores.send_newsletter, "15m")
    add_schedule("full-export", chores.export_orders, "15m", args=[True])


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
