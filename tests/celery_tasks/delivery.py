"""Running a message in the test's own process, so that the test chooses the order of events."""

from celery.app.trace import build_tracer
from celery.worker.request import Request


def deliver(app, message):
    """Run it as a worker's pool does, and return the task's value or exception."""
    request = Request(message, app=app)
    trace = build_tracer(request.name, request.task, app=app)
    args, kwargs, canvas = message.payload
    value = trace(request.id, args, kwargs, request.request_dict | canvas).retval
    value = getattr(value, "exception", value)
    return getattr(value, "exc", value)
