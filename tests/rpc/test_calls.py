import socket
from random import Random

import pytest
import trio

from nvstore.base.address import Address
from nvstore.base.errors import Error, Unreachable, Unsupported
from nvstore.base.units import MIB
from nvstore.protocol.codec import encode
from nvstore.protocol.extents import Get, Put
from nvstore.protocol.frames import FrameKind, pack_frame
from nvstore.protocol.limits import EXTENT_BYTES
from nvstore.protocol.nodes import GetStatus
from nvstore.rpc import server
from nvstore.rpc.client import Channel
from tests.rpc.rig import POOL_BYTES, Rig, put_request, read_to_end

BODY = encode(put_request(b"bad"))
FRAME = pack_frame(FrameKind.REQUEST, 1, BODY, MIB, Put.CODE)


@pytest.fixture
async def rig(nursery):
    return await Rig.start(nursery)


async def test_more_calls_than_the_pool_holds_all_get_their_own_replies(rig):
    async with trio.open_nursery() as nursery:
        for number, size in enumerate([3, 4096, 16_385, MIB + 1, EXTENT_BYTES] * 4):
            nursery.start_soon(rig.round_trip, b"%d" % number, Random(number).randbytes(size))
    await rig.wait_for_free_bytes(POOL_BYTES)


async def test_a_slow_or_abandoned_call_holds_up_no_other(rig):
    rig.held_keys[b"slow"] = trio.Event()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(rig.round_trip, b"slow", bytes(MIB))
        await rig.wait_for_free_bytes(POOL_BYTES - MIB)
        await rig.round_trip()
        nursery.cancel_scope.cancel()
    rig.held_keys[b"slow"].set()
    await rig.wait_for_free_bytes(POOL_BYTES)
    await rig.round_trip()


async def test_an_unknown_request_or_a_bug_in_a_handler_fails_that_call_alone(rig):
    with pytest.raises(Unsupported):
        await rig.channel.call(GetStatus())
    with pytest.raises(Error, match=r"internal error.*KeyError"):
        await rig.channel.call(Get(1, b"absent", 0, 0))
    await rig.round_trip()


@pytest.mark.parametrize(
    "frame",
    [
        b"\xff" * 100,
        FRAME[:-1] + b"\xff",
        pack_frame(FrameKind.REQUEST, 1, BODY, EXTENT_BYTES + 1, Put.CODE),
        pack_frame(FrameKind.REQUEST, 1, encode(Get(1, b"", 0, 0)), 1, Get.CODE),
        pack_frame(FrameKind.REPLY, 1, BODY, 0, Put.CODE),
        pack_frame(FrameKind.REQUEST, 1, b"\xc1", MIB, Put.CODE),
        pack_frame(FrameKind.REQUEST, 1, encode(("a", "b")), MIB, Put.CODE),
    ],
    ids=["noise", "damaged", "oversized", "stray payload", "a reply", "not msgpack", "wrong types"],
)
async def test_a_senseless_frame_ends_its_connection_alone(frame, rig):
    rig.held_keys[b"bystander"] = trio.Event()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(rig.round_trip, b"bystander", bytes(MIB))
        await rig.wait_for_free_bytes(POOL_BYTES - MIB)
        stream = await rig.raw_stream()
        await stream.send([frame])
        assert await read_to_end(stream) == b""
        rig.held_keys[b"bystander"].set()
    assert rig.stored.keys() == {b"bystander"}


@pytest.mark.parametrize("size_bytes", [10, len(FRAME) - 1, len(FRAME) + 10])
async def test_a_truncated_frame_is_not_answered_and_its_buffer_returns(size_bytes, rig):
    stream = await rig.raw_stream()
    await stream.send([(FRAME + bytes(10))[:size_bytes]])
    await rig.wait_for_free_bytes(POOL_BYTES - MIB * (size_bytes > len(FRAME)))
    stream.close()
    await rig.wait_for_free_bytes(POOL_BYTES)
    await rig.round_trip()
    assert b"bad" not in rig.stored


async def test_a_peer_that_stalls_in_mid_frame_loses_its_buffer(rig, monkeypatch):
    monkeypatch.setattr(server, "STALL_S", 1)
    stream = await rig.raw_stream()
    await stream.send([FRAME])
    await read_to_end(stream)
    await rig.wait_for_free_bytes(POOL_BYTES)


async def test_a_lost_connection_fails_its_calls_and_the_next_call_reconnects(rig):
    async def expect_failure():
        with pytest.raises(Unreachable):
            await rig.round_trip(b"lost", bytes(MIB))

    rig.held_keys[b"lost"] = trio.Event()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(expect_failure)
        await rig.wait_for_free_bytes(POOL_BYTES - MIB)
        rig.channel.disconnect()
    await rig.wait_for_free_bytes(POOL_BYTES)
    await rig.round_trip()


async def test_a_channel_moves_on_to_an_address_that_answers(rig):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        dead = Address(*refusing.getsockname())
        with pytest.raises(Unreachable, match=f"{dead}: Connection refused"):
            await Channel(rig.endpoint, [dead], rig.nursery).call(put_request())
        await Channel(rig.endpoint, [dead, rig.address], rig.nursery).call(put_request())
    assert b"key" in rig.stored
