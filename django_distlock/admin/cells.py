"""How names, times and outcomes are shown. Each outcome has a mark as well as a colour."""

from collections.abc import Sequence
from datetime import datetime

from django.conf import settings
from django.utils import timezone
from django.utils.html import format_html, format_html_join
from django.utils.safestring import mark_safe
from django.utils.text import Truncator

from django_distlock.db import orm
from django_distlock.models import Run
from django_distlock.operations.jobs import RECENT, duration
from django_distlock.utils.durations import brief
from django_distlock.utils.text import printable

_MARKS = {
    "running": "\N{BLACK RIGHT-POINTING SMALL TRIANGLE}",
    "succeeded": "\N{CHECK MARK}",
    "failed": "\N{MULTIPLICATION X}",
    "retried": "\N{CLOCKWISE OPEN CIRCLE ARROW}",
    "skipped": "\N{EN DASH}",
    "lost": "?",
    "crashed": "!",
}
_STEP, _TALLEST, _HEIGHT = 9, 20, 32  # pixels


def name(text: str, longest: int = 1000) -> str:
    """A lock's name. Edge spaces and control characters show, since they tell names apart."""
    return format_html('<code class="distlock-name">{}</code>', printable(shorten(text, longest)))


def dotted(path: str) -> str:
    """A job's name, which wraps at its dots."""
    return format_html_join(mark_safe("<wbr>."), "{}", ([part] for part in path.split(".")))


def shorten(text: str, longest: int) -> str:
    return text if len(text) <= longest else Truncator(text).chars(longest)


def local(instant: datetime) -> datetime:
    return timezone.localtime(instant) if settings.USE_TZ else orm.stored(orm.loaded(instant))


def _timestamp(instant: datetime | None) -> str:
    return f"{local(instant):%Y-%m-%d %H:%M:%S}" if instant else ""


def time(instant: datetime | None) -> str:
    return format_html("<time>{}</time>", _timestamp(instant)) if instant else ""


def outcome(status: str) -> str:
    template = (
        '<span class="distlock-outcome distlock-{0}"><b aria-hidden="true">{1}</b> {0}</span>'
    )
    return format_html(template, status, _MARKS.get(status, ""))


def chart(runs: Sequence[Run]) -> str:
    """An SVG bar chart of the runs' durations, with the newest on the right."""
    longest = max((duration(run) or 0 for run in runs), default=0) or 1
    bars = []
    for place, run in enumerate(runs, RECENT - len(runs)):
        took, x = duration(run), place * _STEP
        height = max(round(_TALLEST * (took or 0) / longest), 2)
        mark = "" if run.status == Run.Status.SUCCEEDED else _MARKS.get(run.status, "")
        title = f"{_timestamp(run.started_at)} on {run.node}: {run.status} {brief(took)}"
        bars.append((run.status, title, x + 1, _HEIGHT - height, height, x + 4.5, mark))
    bar = (
        '<g class="distlock-{0}"><title>{1}</title><rect x="{2}" y="{3}" width="7" height="{4}"/>'
        '<text x="{5}" y="{3}" dy="-2">{6}</text></g>'
    )
    successes = sum(run.status == Run.Status.SUCCEEDED for run in runs)
    return format_html(
        '<svg class="distlock-runs" width="{}" height="{}" role="img" aria-label="{}">{}</svg>',
        RECENT * _STEP,
        _HEIGHT,
        f"{successes} of the last {len(runs)} runs succeeded",
        format_html_join("", bar, bars),
    )
