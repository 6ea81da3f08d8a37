"""The site for preloaded gevent workers, which must patch before anything else is imported."""

from gevent import monkey

monkey.patch_all()

from tests.hosting.web import wsgi  # noqa: E402, F401
