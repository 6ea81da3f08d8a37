"""The `health` and `metrics` views."""

from collections.abc import Callable
from hashlib import sha256
from hmac import compare_digest

from django.contrib.auth.decorators import login_not_required
from django.db import DatabaseError, connections, transaction
from django.http import HttpRequest, HttpResponse
from django.views.decorators.cache import never_cache
from django.views.decorators.debug import sensitive_variables
from django.views.decorators.http import require_safe

from django_distlock import conf
from django_distlock.db import compat
from django_distlock.operations.health import is_healthy
from django_distlock.operations.status import current_status

View = Callable[[HttpRequest], HttpResponse]


def _for_monitors(view: View) -> View:
    """Keep the site's login, cache and transactions out of the way of a monitor."""
    view = login_not_required(never_cache(require_safe(view)))
    for alias in connections:  # ATOMIC_REQUESTS would fail, or hang, while a database is down
        view = transaction.non_atomic_requests(alias)(view)
    return view


@_for_monitors
def health(request: HttpRequest) -> HttpResponse:
    """Answer 200 if this node can take locks and reach the ledger, and otherwise 503."""
    if is_healthy():
        return _plain("ok", 200)
    response = _plain("unavailable", 503)
    compat.mark_logged(response)  # or Django would mail ADMINS at every probe
    return response


@_for_monitors
def metrics(request: HttpRequest) -> HttpResponse:
    """Give Prometheus text to the bearer of DISTLOCK_METRICS_TOKEN, or to staff with `view_job`."""
    if not _has_token(request) and (refusal := _refuse_unless_staff(request)):
        return refusal
    from django_distlock import prometheus  # late, since `health` needs no extra

    body = prometheus.exposition(current_status(with_locks=True))
    return HttpResponse(body, content_type=prometheus.CONTENT_TYPE)


@sensitive_variables()
def _has_token(request: HttpRequest) -> bool:
    token = conf.metrics_token()
    scheme, _, given = request.headers.get("Authorization", "").strip().partition(" ")
    # Digests are of equal length, so the time taken does not tell the token's length either.
    ours, theirs = (sha256(ascii(text).encode()).digest() for text in (token, given.strip()))
    return compare_digest(ours, theirs) and bool(token) and scheme.lower() == "bearer"


def _refuse_unless_staff(request: HttpRequest) -> HttpResponse | None:
    user = getattr(request, "user", None)  # which a site without django.contrib.auth lacks
    try:
        if user is None or not user.is_authenticated:
            response = _plain("Send the header Authorization: Bearer <token>.", 401)
            response["WWW-Authenticate"] = "Bearer"
            return response
        is_staff = user.is_active and getattr(user, "is_staff", False)
        if is_staff and user.has_perm("django_distlock.view_job"):
            return None
    except DatabaseError:
        return _plain("A login cannot be checked while the database is down. Use the token.", 503)
    return _plain("This needs a staff user who may view jobs.", 403)


def _plain(text: str, status: int) -> HttpResponse:
    return HttpResponse(f"{text}\n", content_type="text/plain; charset=utf-8", status=status)
