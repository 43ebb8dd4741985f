"""Connections that cost the generator less than they cost the server.

The handshake, frames and records are the product's own. Only the loop and the TLS around them
differ: the product's client would take more CPU than the server that is being measured.
"""

import asyncio
import contextlib
import itertools
import socket
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from nvstore.base.address import Address
from nvstore.base.buffers import Bytes
from nvstore.base.cluster_file import ClusterFile
from nvstore.base.errors import Error, Unreachable, rebuild
from nvstore.base.system import System
from nvstore.protocol import codec
from nvstore.protocol.frames import (
    HEADER_BYTES,
    NO_ORIGIN,
    FrameKind,
    Header,
    RequestOrigin,
    pack_frame,
    unpack_header,
)
from nvstore.protocol.request import REQUESTS, Failure, Request
from nvstore.rpc import handshake
from nvstore.rpc.crowding import Crowded
from nvstore.rpc.transport import Stream
from tests.python_tls import TlsStream

Answer = Callable[[Any, bytes], Awaitable[tuple[object, bytes]]]
"""Takes a request and its payload, and returns the reply and its payload."""

_SYSTEM = System()
_DIALS_PER_TURN = asyncio.Semaphore(16)
"""Real clients have a core each. Begun all at once here, their handshakes would all time out."""


class _Socket:
    """A `Stream` on asyncio. It stays registered with the loop, which saves two system calls."""

    local_host, binding = "", b""

    def __init__(self, connected: socket.socket, peer: str) -> None:
        connected.setblocking(False)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.peer, self._socket = peer, connected
        self._loop = asyncio.get_running_loop()
        self._received, self._arrived = bytearray(), asyncio.Event()
        self._loop.add_reader(connected.fileno(), self._read)

    def _read(self) -> None:
        data = b""
        with contextlib.suppress(OSError):
            data = self._socket.recv(65536)
        self._received += data
        self._arrived.set()
        if not data:
            self.close()

    async def send(self, buffers: Sequence[Bytes]) -> None:
        try:
            await self._loop.sock_sendall(self._socket, b"".join(buffers))
        except OSError as error:
            raise Unreachable(f"the connection to {self.peer} broke: {error}") from None

    async def peek(self) -> int:
        await self.receive_into(first := memoryview(bytearray(1)))
        self._received[:0] = first
        return first[0]

    async def secured(self, accepting: bool) -> Stream:
        return await TlsStream(self, accepting).shake_hands()

    async def receive_into(self, buffer: memoryview) -> int:
        while not self._received:
            if self._socket.fileno() < 0:
                raise Unreachable(f"{self.peer} closed the connection")
            self._arrived.clear()
            await self._arrived.wait()
        count = min(len(buffer), len(self._received))
        buffer[:count] = self._received[:count]
        del self._received[:count]
        return count

    def close(self) -> None:
        if self._socket.fileno() >= 0:
            self._loop.remove_reader(self._socket.fileno())
            self._socket.close()
            self._arrived.set()


class Line:
    """Like a `Channel` to the metadata server: it connects when needed, and retries no request."""

    def __init__(self, cluster: ClusterFile, source_host: str) -> None:
        self.first_sent_at: dict[int, float] = {}
        """When each lease, or 0, first made a request on the present connection."""
        self._cluster, self._source_host = cluster, source_host
        self._stream: Stream | None = None
        self._connecting = asyncio.Lock()
        self._calls: dict[int, asyncio.Future[tuple[Header, memoryview]]] = {}
        self._numbers = itertools.count(1)

    async def call(self, request: Request[Any], origin: RequestOrigin = NO_ORIGIN) -> Any:
        stream, number = self._stream or await self._connect(), next(self._numbers)
        self.first_sent_at.setdefault(origin.lease, time.monotonic())
        answer = self._calls[number] = asyncio.get_running_loop().create_future()
        frame = pack_frame(
            FrameKind.REQUEST, number, codec.encode(request), 0, request.CODE, origin
        )
        with contextlib.suppress(Unreachable):  # The receiver fails the call.
            await stream.send([frame])
        header, body = await answer
        if header.kind == FrameKind.FAILURE:
            failure = codec.decode(Failure, body)
            raise rebuild(failure.name, failure.errno, failure.message)
        return codec.decode(request.REPLY, body)

    async def _connect(self) -> Stream:
        async with self._connecting:
            while self._stream is None:
                async with _DIALS_PER_TURN:
                    await asyncio.sleep(0)
                try:
                    async with asyncio.timeout(handshake.TIMEOUT_S):
                        self._stream = await self._dial()
                except Crowded as notice:
                    await asyncio.sleep(notice.return_in_s)
                except (TimeoutError, ConnectionError) as error:
                    raise Unreachable(f"cannot connect: {error!r}") from None
                else:
                    self._receiver = asyncio.create_task(self._receive(self._stream))
            return self._stream

    async def _dial(self) -> Stream:
        server, new = self._cluster.meta[0], socket.socket()
        with contextlib.ExitStack() as unless_done:
            unless_done.callback(new.close)
            new.setblocking(False)
            new.setsockopt(socket.IPPROTO_IP, socket.IP_BIND_ADDRESS_NO_PORT, 1)
            new.bind((self._source_host, 0))
            await asyncio.get_running_loop().sock_connect(new, (server.host, server.port))
            stream: Stream = _Socket(new, str(server))
            unless_done.callback(stream.close)
            if self._cluster.tls:
                stream = await stream.secured(accepting=False)
            await handshake.introduce(stream, self._cluster, _SYSTEM)
            unless_done.pop_all()
        return stream

    async def _receive(self, stream: Stream) -> None:
        try:
            while True:
                header, body = await _receive_frame(stream)
                if header.kind != FrameKind.WORKING:
                    self._calls.pop(header.call).set_result((header, body))
        except Unreachable as error:
            stream.close()
            self._stream, self.first_sent_at = None, {}
            while self._calls:
                self._calls.popitem()[1].set_exception(error.again())


class Port:
    """Where a daemon listens."""

    def __init__(self, host: str) -> None:
        self._socket = socket.create_server((host, 0))
        self._socket.setblocking(False)
        self.address = Address(*self._socket.getsockname())

    async def serve(self, cluster: ClusterFile, answer: Answer) -> None:
        async with asyncio.TaskGroup() as group:
            while True:
                connected, peer = await asyncio.get_running_loop().sock_accept(self._socket)
                group.create_task(_serve(_Socket(connected, peer[0]), cluster, answer))


async def _serve(stream: Stream, cluster: ClusterFile, answer: Answer) -> None:
    async def reply_to(header: Header, body: memoryview, payload: bytes) -> None:
        reply, payload = await answer(codec.decode(REQUESTS[header.code], body), payload)
        unanswered.remove(header.call)
        await send(
            pack_frame(FrameKind.REPLY, header.call, codec.encode(reply), len(payload)), payload
        )

    async def show_life(number: int) -> None:
        while True:
            await asyncio.sleep(1)
            if number not in unanswered:
                return
            await send(pack_frame(FrameKind.WORKING, 0))

    async def send(*buffers: bytes) -> None:
        async with sending:
            with contextlib.suppress(Unreachable):
                await stream.send(buffers)

    unanswered, sending = set[int](), asyncio.Lock()
    async with asyncio.TaskGroup() as group:
        with contextlib.closing(stream), contextlib.suppress(Error):
            stream, _ = await handshake.admit(stream, cluster, _SYSTEM, lambda _: cluster.keys)
            while True:
                header, body = await _receive_frame(stream)
                payload = bytes(await _receive(stream, header.payload_bytes))
                unanswered.add(header.call)
                group.create_task(reply_to(header, body, payload))
                group.create_task(show_life(header.call))


async def _receive_frame(stream: Stream) -> tuple[Header, memoryview]:
    header = unpack_header(await _receive(stream, HEADER_BYTES))
    return header, await _receive(stream, header.body_bytes)


async def _receive(stream: Stream, size_bytes: int) -> memoryview:
    whole, filled = memoryview(bytearray(size_bytes)), 0
    while filled < size_bytes:
        filled += await stream.receive_into(whole[filled:])
    return whole
