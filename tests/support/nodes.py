"""Real child processes that stand in for the other machines of a cluster."""

import contextlib
import itertools
import multiprocessing
import os
import pickle
import queue
import signal
import threading
import time
import traceback
from concurrent.futures import Future
from dataclasses import dataclass, field

import psutil
import time_machine
from django.db import connections

import django_distlock

from .stores import use_settings
from .waiting import TIMEOUT, wait_until

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["tests.support.preload"])


class NodeDied(Exception):
    pass


class NodeTraceback(Exception):
    pass


class Call(Future):
    def result(self, timeout=TIMEOUT):
        return super().result(timeout)

    def exception(self, timeout=TIMEOUT):
        return super().exception(timeout)


@dataclass
class RemoteLease:
    """A lease that a node keeps. As an argument of a call there, it is the real one again."""

    key: int
    token: int
    epoch: int
    node: "Node | None" = field(default=None, repr=False)

    def __reduce__(self):
        return RemoteLease, (self.key, self.token, self.epoch)

    @property
    def lost(self):
        return self.node.call(getattr, self, "lost")

    def check(self):
        self.node.call(_call_method, self, "check")

    def release(self):
        self.node.call(_call_method, self, "release")


class Node:
    def __init__(self, name, settings, *, machine, skew=0, relay=None):
        self.name = name
        self.relay = relay
        self._calls = {}
        self._ids = itertools.count()
        self._sending = threading.Lock()
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, settings, machine, skew))
        self._process.start()
        theirs.close()
        self.pid = self._process.pid
        threading.Thread(target=self._read, daemon=True).start()

    def call(self, function, /, *args, **kwargs):
        """Run it on the node's main thread; return its result or raise its exception."""
        return self._send(False, function, args, kwargs).result()

    def start(self, function, /, *args, **kwargs):
        """Run it on a new thread of the node; return a Future."""
        return self._send(True, function, args, kwargs)

    def start_on_main_thread(self, function, /, *args, **kwargs):
        """Like start(), for code that a signal must interrupt."""
        return self._send(False, function, args, kwargs)

    def acquire(self, name, **options):
        return self.call(acquire, name, **options)

    def try_acquire(self, name, **options):
        return self.call(try_acquire, name, **options)

    def signal(self, number):
        if self._process.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self._process.join(TIMEOUT)

    def freeze(self):
        self.signal(signal.SIGSTOP)
        # The signal takes effect only when the process is next scheduled.
        wait_until(lambda: psutil.Process(self.pid).status() == psutil.STATUS_STOPPED)

    def thaw(self):
        self.signal(signal.SIGCONT)

    def _send(self, background, function, args, kwargs):
        # Pickled apart, so that the node can report a function that it cannot import.
        work = pickle.dumps((function, args, kwargs))
        with self._sending:
            number = next(self._ids)
            call = self._calls[number] = Call()
            self._pipe.send((number, background, work))
        return call

    def _read(self):
        with self._pipe, contextlib.suppress(EOFError, OSError):
            while True:
                number, value, trace = self._pipe.recv()
                call = self._calls.pop(number)
                if trace:
                    value.__cause__ = NodeTraceback(f"on {self.name}\n{trace}")
                    call.set_exception(value)
                    continue
                if isinstance(value, RemoteLease):
                    value.node = self
                call.set_result(value)
        for call in list(self._calls.values()):
            call.set_exception(NodeDied(self.name))


def acquire(name, **options):
    return django_distlock.Lock(name, **options).acquire()


def try_acquire(name, **options):
    return django_distlock.Lock(name, **options).try_acquire()


def _call_method(target, name):
    return getattr(target, name)()


def _serve(pipe, settings, machine, skew):
    """The child's main function."""
    from django_distlock.backends import holder

    if machine is not None:
        holder.MACHINE = machine
    # A shell starts background jobs with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    leases = {}
    sending = threading.Lock()
    foreground = queue.Queue()

    def run(number, work):
        try:
            function, args, kwargs = pickle.loads(work)
            args = [leases[arg.key] if isinstance(arg, RemoteLease) else arg for arg in args]
            value = function(*args, **kwargs)
            if isinstance(value, django_distlock.Lease):
                leases[number] = value
                value = RemoteLease(number, value.token, value.epoch)
            reply = pickle.dumps((number, value, None))
        except BaseException as error:
            trace = traceback.format_exc()
            try:
                reply = pickle.dumps((number, error, trace))
                pickle.loads(reply)
            except Exception:
                reply = pickle.dumps((number, RuntimeError(repr(error)), trace))
        with sending:
            pipe.send_bytes(reply)

    def run_in_thread(number, work):
        run(number, work)
        connections.close_all()

    def listen():
        with contextlib.suppress(EOFError, OSError):
            while True:
                number, background, work = pipe.recv()
                if background:
                    threading.Thread(target=run_in_thread, args=(number, work), daemon=True).start()
                else:
                    foreground.put((number, work))
        os._exit(0)  # pytest is gone

    if skew:
        time_machine.travel(time.time() + skew).start()
    with use_settings(settings):
        threading.Thread(target=listen, daemon=True).start()
        while True:
            run(*foreground.get())
