"""A network in memory that fails as TCP can: it stalls, breaks and delivers late, but in order."""

import contextlib
import enum
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from random import Random

import trio

from nvstore.base.address import Address
from nvstore.base.buffers import Bytes
from nvstore.base.errors import ProtocolError, Unreachable
from nvstore.protocol.frames import HEADER_BYTES, FrameKind, unpack_header
from nvstore.protocol.request import REQUESTS
from tests.python_tls import TlsStream
from tests.simulation.clock import Sleeper

_LATENCY_S = 0.001


class Fault(enum.Enum):
    DROP = "breaks the connection in place of arriving"
    REPEAT = "arrives twice"


@dataclass(frozen=True, slots=True)
class Message:
    client: str
    server: str
    request: type
    is_reply: bool
    frame: bytes


Meddler = Callable[[Message], Fault | float | None]
"""Returns what befalls a message: a fault, a delay in seconds, or nothing."""


class SimulatedNetwork:
    def __init__(self, random: Random) -> None:
        self.random = random
        self.meddlers: list[Meddler] = []
        self.listeners: dict[Address, _Listener] = {}
        self.hosts: dict[str, Host] = {}
        self.taps: list[Callable[[str, str, bytes], None]] = []
        """Each is called with the sender, the receiver and the bytes of all that is sent."""
        self._cuts: list[tuple[str, tuple[str, ...]]] = []
        self._healed = trio.Event()

    @contextlib.contextmanager
    def cut(self, host: str, *others: str) -> Iterator[None]:
        """Hold all traffic of a host, or only that with `others`. It flows again afterwards."""
        self._cuts.append((host, others))
        try:
            yield
        finally:
            self._cuts.remove((host, others))
            self._healed.set()
            self._healed = trio.Event()

    def once(
        self, request: type, fate: Fault | float, *, reply: bool = False, client: str = ""
    ) -> trio.Event:
        """Meddle with the next such request, or reply. The event is set when it is sent."""
        sent = trio.Event()

        def meddle(message: Message) -> Fault | float | None:
            if sent.is_set() or (message.request, message.is_reply) != (request, reply):
                return None
            if client not in ("", message.client):
                return None
            sent.set()
            return fate

        self.meddlers.append(meddle)
        return sent

    def record(self, request: type) -> list[Message]:
        """Return a list that fills with the requests of this kind."""
        seen: list[Message] = []

        def note(message: Message) -> None:
            if message.request is request and not message.is_reply:
                seen.append(message)

        self.meddlers.append(note)
        return seen

    def peers_of(self, host: str) -> list[str]:
        """Where its open sockets lead."""
        return [socket.peer for socket in self.hosts[host].sockets if isinstance(socket, _Stream)]

    def is_cut(self, one: str, other: str) -> bool:
        ends = {one, other}
        return any(host in ends and (not far or ends & set(far)) for host, far in self._cuts)

    async def await_route(self, one: str, other: str) -> None:
        while self.is_cut(one, other):
            await self._healed.wait()


class Host:
    """The network as one process sees it."""

    def __init__(self, network: SimulatedNetwork, name: str) -> None:
        self.network = network
        self.name = name
        self.sockets: dict[_Stream | _Listener, None] = {}
        self._dead = False
        network.hosts[name] = self

    async def connect(self, address: Address) -> "_Stream":
        await trio.sleep(_LATENCY_S)
        await self.network.await_route(self.name, address.host)
        listener = self.network.listeners.get(address)
        if listener is None or self._dead:
            raise Unreachable(f"cannot connect to {address}: Connection refused")
        near, far = _Stream(self, address.host), _Stream(listener.host, self.name)
        near.far, far.far, far.requests = far, near, near.requests
        listener.backlog.send_nowait(far)
        return near

    async def listen(self, address: Address) -> "_Listener":
        return _Listener(self, address)

    def die(self) -> None:
        """Close every socket, so that no clean-up of the process is heard."""
        self._dead = True
        for socket in list(self.sockets):
            socket.close()


class _Listener:
    def __init__(self, host: Host, address: Address) -> None:
        self.host = host
        self.address = address
        self.backlog, self._arrivals = trio.open_memory_channel(math.inf)
        host.network.listeners[address] = self
        host.sockets[self] = None

    async def accept(self) -> "_Stream":
        return await self._arrivals.receive()

    def close(self) -> None:
        if self.host.network.listeners.get(self.address) is self:
            del self.host.network.listeners[self.address]


class _Stream:
    binding = b""

    def __init__(self, host: Host, peer: str) -> None:
        self.peer = peer
        self.local_host = host.name
        self.far: _Stream
        self.requests: dict[int, type] = {}
        self._host = host
        self._network = host.network
        self._inbox: deque[tuple[float, memoryview]] = deque()
        """Bytes and when they are due. An empty item is the end of the stream."""
        self._receiver = Sleeper()
        self._closed = False
        host.sockets[self] = None

    async def send(self, buffers: Sequence[Bytes]) -> None:
        if self._closed:
            raise Unreachable(f"the connection to {self.peer} broke: closed")
        for data, message in self._split(b"".join(buffers)):
            for tap in self._network.taps:
                tap(self.local_host, self.peer, data)
            fates = [meddle(message) for meddle in self._network.meddlers] if message else []
            fate = next((fate for fate in fates if fate is not None), 0.0)
            if fate is Fault.DROP:
                self.close()
                return
            self.far.deliver(data, 0.0 if fate is Fault.REPEAT else fate)
            if fate is Fault.REPEAT:
                self.far.deliver(data)

    async def peek(self) -> int:
        await self.receive_into(first := memoryview(bytearray(1)))
        self._inbox.appendleft((0.0, first))
        return first[0]

    async def secured(self, accepting: bool) -> TlsStream:
        return await TlsStream(self, accepting).shake_hands()

    async def receive_into(self, buffer: memoryview) -> int:
        await trio.lowlevel.checkpoint_if_cancelled()
        while not self._closed:
            due = self._inbox[0][0] if self._inbox else math.inf
            if due > trio.current_time():
                await self._receiver.wait(due)
            elif self._network.is_cut(self.local_host, self.peer):
                await self._network.await_route(self.local_host, self.peer)
            elif data := self._inbox[0][1]:
                count = min(len(data), len(buffer))
                buffer[:count] = data[:count]
                self._inbox.popleft()
                if count < len(data):
                    self._inbox.appendleft((due, data[count:]))
                return count
            else:
                break
        raise Unreachable(f"{self.peer} closed the connection")

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            del self._host.sockets[self]
            self._receiver.wake_by(trio.current_time())
            self.far.deliver(b"")

    def deliver(self, data: bytes, delay_s: float = 0.0) -> None:
        due = trio.current_time() + delay_s + self._network.random.random() * _LATENCY_S
        self._inbox.append((due, memoryview(data)))
        self._receiver.wake_by(self._inbox[0][0])

    def _split(self, data: bytes) -> Iterator[tuple[bytes, Message | None]]:
        while data:
            try:
                header = unpack_header(
                    memoryview(data)[:HEADER_BYTES].tobytes().ljust(HEADER_BYTES)
                )
            except ProtocolError:  # The handshake is not framed.
                yield data, None
                return
            size_bytes = HEADER_BYTES + header.body_bytes + header.payload_bytes
            frame, data = data[:size_bytes], data[size_bytes:]
            if header.kind == FrameKind.REQUEST:
                request = self.requests[header.call] = REQUESTS[header.code]
                yield frame, Message(self.local_host, self.peer, request, False, frame)
            elif request := self.requests.get(header.call):
                yield frame, Message(self.peer, self.local_host, request, True, frame)
            else:
                yield frame, None
