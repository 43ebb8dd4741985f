import contextlib
import os
from dataclasses import replace
from random import Random

import pytest
import trio
import trio.testing

from nvstore.base.address import Address
from nvstore.base.errors import Unreachable, WrongKey
from nvstore.base.units import MIB
from nvstore.protocol.frames import HEADER_BYTES, FrameKind, pack_frame, unpack_header
from nvstore.rpc import handshake, server
from nvstore.rpc.client import Channel
from nvstore.rpc.transport import TcpNetwork
from tests.python_tls import TlsStream
from tests.rpc.rig import Rig, put_request


def encrypted(rig, address):
    return Channel(
        replace(rig.endpoint, cluster=replace(rig.endpoint.cluster, tls=True)),
        [address],
        rig.nursery,
    )


@pytest.mark.parametrize("size", [2, 16384, 70_000, 81_920, 83_000, 300_001, 4 * MIB])
async def test_payloads_of_every_size_arrive(nursery, size):
    rig = await Rig.start(nursery)
    rig.channel = encrypted(rig, rig.address)
    with trio.fail_after(20):
        await rig.round_trip(data=os.urandom(size))


@contextlib.asynccontextmanager
async def secured_pair():
    with contextlib.closing(await TcpNetwork().listen(Address("127.0.0.1", 0))) as listener:
        near, accepted = await TcpNetwork().connect(listener.address), []

        async def accept():
            accepted.append(await (await listener.accept()).secured(accepting=True))

        async with trio.open_nursery() as nursery:
            nursery.start_soon(accept)
            await near.secured(accepting=False)
    with contextlib.closing(near), contextlib.closing(accepted[0]):
        yield near, accepted[0]


async def receive(stream, size):
    whole, filled = memoryview(bytearray(size)), 0
    while filled < size:
        filled += await stream.receive_into(whole[filled:])
    return bytes(whole)


async def test_buffers_of_any_sizes_arrive_in_order_through_a_full_socket(nursery):
    random = Random(1)
    sizes = [random.choice((0, 1, 52, 4096, 16383, 16384, 16385, 50_000)) for _ in range(2500)]
    buffers = [random.randbytes(size) for size in sizes]
    async with secured_pair() as (near, far):
        nursery.start_soon(near.send, buffers)
        await trio.testing.wait_all_tasks_blocked()
        assert await receive(far, sum(sizes)) == b"".join(buffers)


async def test_what_was_sent_before_a_close_arrives_and_then_the_close():
    async with secured_pair() as (near, far):
        await near.send([b"last words"])
        near.close()
        assert await far.receive_into(memoryview(bytearray(100))) == 10
        with pytest.raises(Unreachable, match="closed the connection"):
            await receive(far, 1)


async def test_a_forged_record_ends_the_connection_after_the_true_ones():
    async with secured_pair() as (near, far):
        await near.send([b"true"])
        os.write(near.fileno(), b"\x17\x03\x03\x00\x20" + bytes(32))
        assert await far.receive_into(memoryview(bytearray(100))) == 4
        with pytest.raises(Unreachable, match="broke"):
            await receive(far, 1)


async def test_a_client_with_pythons_tls_gets_in_as_the_first_release_does(nursery):
    rig = await Rig.start(nursery)
    with contextlib.closing(await rig.endpoint.network.connect(rig.address)) as plain:
        stream = await TlsStream(plain, accepting=False).shake_hands()
        await handshake.introduce(stream, rig.endpoint.cluster, rig.endpoint.system)
        await stream.send([pack_frame(FrameKind.REQUEST, 7, code=999)])
        assert unpack_header(await receive(stream, HEADER_BYTES)).call == 7


async def test_a_proxy_with_a_certificate_of_its_own_is_found_out(nursery):
    rig = await Rig.start(nursery)
    listener = await rig.endpoint.network.listen(Address("127.0.0.1", 0))

    async def pass_on(source, sink):
        buffer = memoryview(bytearray(4096))
        with contextlib.suppress(Unreachable):
            while True:
                await sink.send([buffer[: await source.receive_into(buffer)]])

    async def proxy():
        far = await (await rig.endpoint.network.connect(rig.address)).secured(accepting=False)
        near = await TlsStream(await listener.accept(), accepting=True).shake_hands()
        nursery.start_soon(pass_on, near, far)
        await pass_on(far, near)

    nursery.start_soon(proxy)
    with contextlib.closing(listener), pytest.raises(WrongKey):
        await encrypted(rig, listener.address).call(put_request(), payload=[b"x"])
    assert not rig.stored


async def test_silent_connections_do_not_keep_a_client_out(nursery, monkeypatch):
    monkeypatch.setattr(server, "MAX_HANDSHAKES", 8)
    monkeypatch.setattr(server.handshake, "TIMEOUT_S", 1000)
    rig = await Rig.start(nursery)
    silent = [await rig.endpoint.network.connect(rig.address) for _ in range(30)]
    for stream in silent:
        await stream.send([b"N"])  # Until then the kernel keeps them to itself.
    with trio.fail_after(20):
        await rig.round_trip()
    for stream in silent:
        stream.close()
