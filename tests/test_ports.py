"""A server that a test stops must find its port free when it starts again."""

import socket
import subprocess
import sys

from tests.support import servers
from tests.support.servers import HOST, free_port


def test_a_port_is_given_out_once():
    assert free_port() != free_port()


def test_another_process_is_not_given_the_port_of_a_stopped_server():
    ours = free_port()
    script = (
        "from tests.support import servers;"
        f"servers._untried_ports = iter([{ours}, *servers.PORTS]);"
        "print(servers.free_port())"
    )
    assert int(subprocess.check_output([sys.executable, "-c", script])) != ours


def test_a_port_that_another_program_listens_on_is_passed_over(monkeypatch):
    taken, unused = free_port(), free_port()
    monkeypatch.setattr(servers, "_untried_ports", iter([taken, unused]))
    with socket.create_server((HOST, taken)):
        assert free_port() == unused


def test_the_kernel_gives_other_sockets_ports_from_another_range():
    with socket.create_server((HOST, 0)) as other:
        assert other.getsockname()[1] > max(servers.PORTS)
    assert free_port() in servers.PORTS
