"""uWSGI as a module, since pyuwsgi cannot be run with `python -m`."""

import sys

import pyuwsgi

if __name__ == "__main__":
    pyuwsgi.run(sys.argv[1:])
