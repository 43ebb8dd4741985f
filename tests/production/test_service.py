import select
import socket

import pytest

from nvstore.base import service
from tests.rig import eventually


@pytest.fixture
def manager(monkeypatch):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listening:
        listening.bind("")  # The kernel picks an abstract name.
        listening.setblocking(False)
        monkeypatch.setenv("NOTIFY_SOCKET", "@" + listening.getsockname()[1:].decode())
        yield listening


def test_a_start_that_holds_up_the_main_thread_is_given_more_time(manager):
    with service.starting():
        eventually(lambda: sum(range(500_000)) and select.select([manager], [], [], 0)[0])
    assert manager.recv(100).startswith(b"EXTEND_TIMEOUT_USEC=")


def test_a_manager_that_does_not_read_never_holds_up_a_server(manager):
    for _ in range(2000):
        service.notify("WATCHDOG=1")
    assert manager.recv(100) == b"WATCHDOG=1"
