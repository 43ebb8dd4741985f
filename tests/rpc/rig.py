"""A server on loopback whose Put keeps a payload and whose Get returns it."""

import trio

from nvstore.base.address import Address
from nvstore.base.cluster_file import ClusterFile
from nvstore.base.errors import Unreachable
from nvstore.base.units import MIB
from nvstore.protocol.extents import Blocks, Get, Put
from nvstore.protocol.request import Done
from nvstore.rpc import handshake
from nvstore.rpc.client import Channel, Endpoint
from nvstore.rpc.server import Server
from nvstore.rpc.transport import TcpNetwork

POOL_BYTES = 8 * MIB


class Rig:
    @classmethod
    async def start(cls, nursery):
        rig = cls(nursery, await TcpNetwork().listen(Address("127.0.0.1", 0)))
        nursery.start_soon(rig.server.serve, rig.listener)
        return rig

    def __init__(self, nursery, listener):
        self.nursery, self.listener, self.address = nursery, listener, listener.address
        self.endpoint = Endpoint(ClusterFile(bytes(16), bytes(range(32)), (self.address,)))
        self.passes, handlers = {}, {Put: self._put, Get: self._get}
        self.server = Server(self.endpoint, handlers, POOL_BYTES, self.passes)
        self.channel = Channel(self.endpoint, [self.address], nursery)
        self.stored, self.held_keys = {}, {}

    async def round_trip(self, key=b"key", data=b"data"):
        await self.channel.call(put_request(key), payload=[data[:1], data[1:]])
        into = memoryview(bytearray(len(data)))
        await self.channel.call(Get(1, key, 0, 0), into=[into[:2], into[2:]])
        assert into.obj == data

    async def raw_stream(self, credentials=None):
        stream = await self.endpoint.network.connect(self.address)
        await handshake.introduce(
            stream, credentials or self.endpoint.cluster, self.endpoint.system
        )
        return stream

    async def wait_for_free_bytes(self, free_bytes):
        with trio.fail_after(20):
            while self.server.pool.budget.free_bytes != free_bytes:
                await trio.sleep(0.005)

    async def _put(self, call, request):
        if request.key in self.held_keys:
            await self.held_keys[request.key].wait()
        self.stored[request.key] = bytes(call.payload)
        return Done()

    async def _get(self, call, request):
        call.reply_payload = [buffer := await call.borrow(len(self.stored[request.key]))]
        buffer[:] = self.stored[request.key]
        return Blocks(b"")


def put_request(key=b"key"):
    return Put(1, key, b"", 0, b"")


async def read_to_end(stream):
    """Return what arrives before the server closes the connection."""
    received, buffer = b"", memoryview(bytearray(4096))
    with trio.fail_after(20):
        try:
            while True:
                received += buffer[: await stream.receive_into(buffer)]
        except Unreachable:
            stream.close()
            return received
