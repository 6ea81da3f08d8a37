import contextlib
import socket
import threading
import time

from .servers import HOST


class Relay:
    """A TCP relay to a loopback port, which breaks the way networks do."""

    def __init__(self, target_port):
        self._target = (HOST, target_port)
        self._listener = socket.create_server((HOST, 0))
        self._listener.settimeout(0.1)
        self.port = self._listener.getsockname()[1]
        self._sockets, self._stranded = set(), set()
        self._closed = False
        self.replies_to_lose = 0
        self.rewrites = {}  # bytes in replies, and what the client gets instead
        self.connections = 0  # all that clients have opened
        self.requests = 0  # packets from clients, which is round trips if they wait for each reply
        self.heal()
        threading.Thread(target=self._accept, daemon=True).start()

    def heal(self):
        """Pass traffic again. A connection that lost bytes stays silent in that direction."""
        self._refusing = self._drop_requests = self._drop_replies = False
        self._delay = 0

    def cut(self):
        """Close every connection, and each new one."""
        self._refusing = True
        self._hang_up(*self._sockets)

    def silence(self):
        """Keep connections open, and pass nothing."""
        self._drop_requests = self._drop_replies = True

    def strand(self):
        """Pass nothing more on the open connections, like a NAT that forgot them. New ones work."""
        self._stranded = set(self._sockets)

    def lose_replies(self):
        """Let the server act on requests, but keep its answers from the client."""
        self._drop_replies = True

    def lose_one_reply(self):
        self.replies_to_lose = 1

    def slow(self, seconds):
        """Delay each packet, in each direction."""
        self._delay = seconds

    def close(self):
        self._closed = True
        self.cut()

    def _accept(self):
        with self._listener:
            while not self._closed:
                with contextlib.suppress(TimeoutError):
                    client, _ = self._listener.accept()
                    self.connections += 1
                    threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client):
        with client, socket.socket() as server, contextlib.suppress(OSError):
            self._sockets |= {client, server}
            try:
                if not self._refusing:
                    server.connect(self._target)
                    replies = threading.Thread(
                        target=self._pump,
                        args=(server, client, self._drops_reply, self.rewrites),
                        daemon=True,
                    )
                    replies.start()
                    self._pump(client, server, self._drops_request, {})
                    replies.join()
            finally:
                self._sockets -= {client, server}

    def _drops_request(self):
        self.requests += 1
        return self._drop_requests

    def _drops_reply(self):
        if self.replies_to_lose:
            self.replies_to_lose -= 1
            return True
        return self._drop_replies

    def _pump(self, source, sink, dropping, rewrites):
        lost = False
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(65536):
                if self._delay:
                    time.sleep(self._delay)
                # TCP never delivers a stream with a hole in it.
                lost = lost or dropping() or source in self._stranded
                for old, new in rewrites.items():
                    data = data.replace(old, new)
                if not lost:
                    sink.sendall(data)
        self._hang_up(source, sink)

    def _hang_up(self, *sockets):
        for sock in sockets:
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)


class AnnouncedPorts(tuple):
    """The ports of Redis servers that send their clients on to each other."""


class Relays:
    """A relay to each of several ports, which all break together."""

    def __init__(self, ports):
        self.members = [Relay(port) for port in ports]
        self.port = tuple(member.port for member in self.members)
        if isinstance(ports, AnnouncedPorts):
            # This is how a port ends, both in CLUSTER SLOTS and in a redirection.
            pairs = zip(ports, self.port, strict=True)
            rewrites = {b":%d\r\n" % real: b":%d\r\n" % ours for real, ours in pairs}
            for member in self.members:
                member.rewrites = rewrites

    def __getattr__(self, action):
        return lambda *args: [getattr(member, action)(*args) for member in self.members]


def relay_to(port):
    return Relays(port) if isinstance(port, tuple) else Relay(port)
