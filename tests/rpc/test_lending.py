"""Payloads that are lent to the socket, and so can still change after they were sent."""

import os
import resource
import signal
import socket
import subprocess
import sys
from dataclasses import replace

import pytest
import trio

from nvstore.base.units import KIB
from nvstore.protocol.codec import encode
from nvstore.protocol.extents import Get
from nvstore.protocol.frames import FrameKind, pack_frame
from nvstore.rpc import loans
from nvstore.rpc.framing import FramedStream
from nvstore.rpc.gate import Pass
from tests.rpc.rig import POOL_BYTES, Rig

DATA = os.urandom(260 * KIB)


@pytest.fixture
async def rig(nursery):
    return await Rig.start(nursery)


async def ask(rig, credentials=None):
    """Return a stream that has had the header of a reply, and that header."""
    rig.stored[b"asked"] = DATA
    frames = FramedStream(await rig.raw_stream(credentials))
    await frames.send(pack_frame(FrameKind.REQUEST, 7, encode(Get(1, b"asked", 0, 0)), 0, Get.CODE))
    await frames.receive_body(header := await frames.receive_header())
    return frames, header


async def test_a_reader_that_is_late_still_gets_its_own_bytes(rig):
    frames, header = await ask(rig)
    assert header.kind == FrameKind.LENT_REPLY
    await rig.wait_for_free_bytes(POOL_BYTES)
    await rig.round_trip(data=bytes(len(DATA)))
    await frames.receive_into(into := memoryview(bytearray(len(DATA))))
    frames.stream.close()
    assert into == DATA


async def test_a_receipt_returns_the_buffer(rig, monkeypatch):
    monkeypatch.setattr(loans, "RECEIPT_S", 3600)
    await rig.round_trip(data=DATA)
    await rig.wait_for_free_bytes(POOL_BYTES)


async def test_peers_that_send_no_receipt_leave_half_of_the_pool(rig, monkeypatch):
    monkeypatch.setattr(loans, "RECEIPT_S", 3600)
    asked = [await ask(rig) for _ in range(POOL_BYTES // len(DATA))]
    await rig.wait_for_free_bytes(POOL_BYTES // 2)
    for frames, _ in asked:
        frames.stream.close()
    await rig.wait_for_free_bytes(POOL_BYTES)


async def test_nothing_is_lent_to_a_token(rig):
    rig.passes[5] = Pass(secret := os.urandom(32), b"", True)
    frames, header = await ask(rig, replace(rig.endpoint.cluster, token=5, key=secret))
    frames.stream.close()
    assert (header.kind, header.payload_bytes) == (FrameKind.REPLY, len(DATA))


async def test_payloads_are_copied_when_no_pipe_can_be_had(rig):
    await rig.round_trip()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        with trio.fail_after(20):
            await rig.round_trip(data=DATA * 15)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_broken_connection_does_not_kill_a_program_that_heeds_sigpipe():
    near, far = socket.socketpair()
    far.close()
    program = (
        "import signal; from nvstore.rpc._lending import lend;"
        f"signal.signal({signal.SIGPIPE}, signal.SIG_DFL); lend(0, (b'x',))"
    )
    with near:
        ended = subprocess.run([sys.executable, "-c", program], stdin=near, capture_output=True)
    assert ended.returncode == 1
    assert b"BrokenPipeError" in ended.stderr
