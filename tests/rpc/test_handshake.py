import contextlib
import dataclasses
import struct

import pytest

from nvstore.base.address import Address
from nvstore.base.errors import IncompatibleVersion, Unreachable, WrongKey
from nvstore.protocol.codec import encode
from nvstore.protocol.frames import FrameKind, pack_frame
from nvstore.rpc import handshake
from nvstore.rpc.client import Channel, Endpoint
from nvstore.rpc.transport import TcpNetwork
from tests.rpc.rig import Rig, put_request, read_to_end

MAGIC = b"NVSTORE\n"


@pytest.fixture
async def rig(nursery):
    return await Rig.start(nursery)


def hello(lowest, highest):
    return struct.pack("<8sHH16sQ32x", MAGIC, lowest, highest, bytes(16), 0)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [({"key": bytes(32)}, "wrong key"), ({"cluster_id": b"x" * 16}, "another cluster")],
)
async def test_a_client_with_the_wrong_cluster_file_is_told_which_part(change, complaint, rig):
    stranger = Endpoint(dataclasses.replace(rig.endpoint.cluster, **change))
    with pytest.raises(WrongKey, match=complaint):
        await Channel(stranger, [rig.address], rig.nursery).call(put_request())
    assert not rig.stored
    await rig.round_trip()


@pytest.mark.parametrize(("lowest", "verdict"), [(1, 0), (900, 1)])
async def test_a_newer_client_is_met_at_a_common_version_or_refused(lowest, verdict, rig):
    stream = await TcpNetwork().connect(rig.address)
    await stream.send([hello(lowest, 901), bytes(32 if verdict == 0 else 0)])
    challenge = struct.unpack_from("<8sHH", await read_to_end(stream))
    assert challenge == (MAGIC, verdict, handshake.WIRE_VERSIONS[-1])


@pytest.mark.parametrize("greeting", [b"GET / HTTP/1.1\r\n\r\n", hello(1, 1)])
async def test_no_request_is_read_before_the_key_is_proved(greeting, rig):
    stream = await TcpNetwork().connect(rig.address)
    request = put_request()
    await stream.send(
        [greeting, pack_frame(FrameKind.REQUEST, 1, encode(request), 0, request.CODE)]
    )
    await read_to_end(stream)
    assert not rig.stored


async def test_a_silent_client_is_dropped(rig, monkeypatch):
    monkeypatch.setattr(handshake, "TIMEOUT_S", 0.05)
    assert await read_to_end(await TcpNetwork().connect(rig.address)) == b""


@pytest.mark.parametrize(
    ("verdict", "version", "error"),
    [(0, 1, WrongKey), (1, 900, IncompatibleVersion), (0, 900, IncompatibleVersion)],
    ids=["no proof of the key", "no common version", "a version that was not offered"],
)
async def test_the_client_checks_the_server_too(verdict, version, error, rig):
    async def answer():
        stream = await listener.accept()
        with contextlib.suppress(Unreachable):
            await stream.send([struct.pack("<8sHH32x", MAGIC, verdict, version), b"x" * 32])
        await read_to_end(stream)

    with contextlib.closing(await TcpNetwork().listen(Address("127.0.0.1", 0))) as listener:
        rig.nursery.start_soon(answer)
        with pytest.raises(error):
            await Channel(rig.endpoint, [listener.address], rig.nursery).call(put_request())
