"""Small reads over read queues (`protocol.read_queues`), with no task, frame or timer for each.

A queue only ever repeats the common case: one good copy, on a device that is quick, answers with
blocks that pass their checks. Whatever else happens, the read's `retry` is called, and that leads
to `get.py`, which tries every copy, reports damage and names errors. So nothing here is needed for
a right answer, and the simulation, whose streams have no descriptors, runs without it.

    what happens                                what follows
    declined, or a block fails its check        that read is retried
    no answer for 0.1 s, or 1 s with no spare   that read is retried, and its device avoided
    none for 5 s, or the stream ends            all are retried, and no queue is opened for 1 s
    the daemon is too old to have queues        it is not asked again for a minute

Invariant: of a read that was started, either `deliver` or `retry` is called, and once.
"""

import contextlib
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import trio

from nvstore.base.address import STORAGE_PORT, Address
from nvstore.base.errors import Error, Unreachable, Unsupported
from nvstore.base.polling import Poller
from nvstore.base.tasks import Promise
from nvstore.extents import _read_queues
from nvstore.protocol import codec
from nvstore.protocol.extents import DeviceId, Extent, Key
from nvstore.protocol.frames import FrameKind, pack_frame
from nvstore.protocol.nodes import DaemonAddress, Device, DeviceMap
from nvstore.protocol.read_queues import OpenReadQueue
from nvstore.rpc.client import SILENCE_S
from nvstore.rpc.dialing import Endpoint, dial_any
from nvstore.rpc.framing import FramedStream
from nvstore.rpc.meter import Meter
from nvstore.rpc.transport import TcpNetwork, TcpStream

MAX_QUEUES = 128
READS_BEFORE_OPENING = 32
"""Within `_DEMAND_S`. A rank that reads a few headers is spared a second connection."""

_DEMAND_S = 2.0
_TICK_S = 0.05
"""Waits count ticks, not seconds, so that a pause of this process is not blamed on a daemon."""
_PATIENCE_TICKS, _SOLE_PATIENCE_TICKS = 2, 20
_SILENT_TICKS = int(SILENCE_S / _TICK_S)
_IDLE_TICKS = int(10 / _TICK_S)
_SPIN_S, _DEEP = 0.00015, 3
"""With so many reads in flight on average, the client does not sleep between replies. That spares
daemons waking it for each, and their batches grow. A lone read gains nothing by it."""
_REST_S, _UNSUPPORTED_REST_S = 1.0, 60.0

Deliver = Callable[[Any, memoryview], None]
"""Gets a read's tag, and its bytes, which are valid only during the call."""
Retry = Callable[[int, int, Any, Any], None]
"""Gets a read's offset, length, `deliver` and tag."""
Pending = tuple[bytes, Deliver, object, Retry, int, int, DeviceId, bool]
"""What to check, `deliver`, tag, `retry`, offset, length, device, and whether it has a spare."""
_Route = tuple[int, "_Queue"]
"""A device's rank, the lowest first, and the queue of its daemon."""
Choices = tuple["_Routes", dict[Key, float], bytes, set[Callable[[], object]]]
"""The routes, the copies that are damaged, the client's own grant, and what is due in a turn."""


class Picture(Protocol):
    """What `Devices` knows and decides."""

    map: DeviceMap
    by_id: dict[DeviceId, Device]
    reported: dict[Key, float]

    def rank(self, device_id: DeviceId) -> int | None: ...

    def note_slow(self, device_id: DeviceId) -> None: ...

    def refresh_if_old(self) -> None: ...


class _Queue(_read_queues.Queue):
    def begin(self, stream: TcpStream, poller: Poller) -> None:
        self.on_end: Callable[[], None] = lambda: None
        self._stream, self._descriptor, self._poller = stream, stream.fileno(), poller
        self._ended = False
        self._ages: dict[int, int] = {}
        """In ticks, of the reads that were pending at the last."""
        self._idle_ticks = 0
        poller.watch(self._descriptor, self.on_ready)

    def tick(self, note_slow: Callable[[DeviceId], None], meter: Meter | None) -> None:
        self._ages = {number: self._ages.get(number, -1) + 1 for number in self.pending}
        for number, age in self._ages.items():
            read = self.pending[number]
            if read and age >= (_PATIENCE_TICKS if read[7] else _SOLE_PATIENCE_TICKS):
                self.pending[number] = None
                note_slow(read[6])
                _retry(read)
        self._idle_ticks = 0 if self.reads or self.pending else self._idle_ticks + 1
        if meter and self.reads:
            meter.called("ReadQueue", self.seconds / self.reads, 0, self.size_bytes, "", self.reads)
        self.reads, self.size_bytes, self.seconds = 0, 0, 0.0
        if max(self._ages.values(), default=0) >= _SILENT_TICKS or self._idle_ticks >= _IDLE_TICKS:
            self.end()

    def end(self) -> None:
        if not self._ended:
            reads = list(filter(None, self.pending.values()))
            self.close()
            self.on_end()
            for read in reads:
                _retry(read)

    def close(self) -> None:
        self._ended = True
        self._poller.forget(self._descriptor, self.on_ready)
        self._stream.close()
        self.pending.clear()


def _retry(read: Pending) -> None:
    _, deliver, tag, retry, offset, length, _, _ = read
    retry(offset, length, deliver, tag)


class _Routes(dict[DeviceId, _Route | None]):
    def __init__(self, find: Callable[[DeviceId], _Route | None]) -> None:
        self._find = find

    def __missing__(self, device_id: DeviceId) -> _Route | None:
        if route := self._find(device_id):
            self[device_id] = route
        return route


class ReadQueues:
    """A client's queues, one for each daemon from which it reads much."""

    def __init__(self, endpoint: Endpoint, devices: Picture, nursery: trio.Nursery) -> None:
        self.poller = Poller(nursery)
        self.routes = _Routes(self._find_route)
        """Cleared when a device gets worse, and at each tick, by when it may have got better."""
        self.open: dict[DaemonAddress, _Queue] = {}
        self._endpoint = endpoint
        self._devices = devices
        self._nursery = nursery
        self._resting_until: dict[DaemonAddress, float] = {}
        self._demand: Counter[DaemonAddress] = Counter()
        self._demand_since = trio.current_time()
        self._opening = 0
        self._ticking = False

    @property
    def choices(self) -> Choices:
        """They hold as long as no task runs."""
        return self.routes, self._devices.reported, self._devices.map.grant, self.poller.due

    async def read(self, extent: Extent, offset: int, into: memoryview) -> bool:
        """Return whether `into` is filled. It is not touched after a cancellation."""
        outcome = Promise[bytes]()

        def deliver(_: object, data: memoryview) -> None:
            outcome.resolve(bytes(data))

        def retry(*_: object) -> None:
            outcome.resolve(b"")

        if not _read_queues.ask(self.choices, extent, offset, len(into), deliver, None, retry):
            return False
        self.poller.settle()
        if data := await outcome.get():
            into[:] = data
        return bool(data)

    def _find_route(self, device_id: DeviceId) -> _Route | None:
        rank = self._devices.rank(device_id)
        if rank is None or not isinstance(self._endpoint.network, TcpNetwork):
            return None
        daemon = self._devices.by_id[device_id].daemon
        if queue := self.open.get(daemon):
            return rank, queue
        now = trio.current_time()
        if now > self._demand_since + _DEMAND_S:
            self._demand.clear()
            self._demand_since = now
        self._demand[daemon] += 1
        wanted = self._demand[daemon] >= READS_BEFORE_OPENING
        has_room = len(self.open) + self._opening < MAX_QUEUES
        if wanted and has_room and now >= self._resting_until.get(daemon, now):
            self._resting_until[daemon] = float("inf")
            self._opening += 1
            self._nursery.start_soon(self._open, daemon)
        return None

    async def _open(self, daemon: DaemonAddress) -> None:
        try:
            queue = await self._dial(daemon)
        except Error as error:
            self._rest(daemon, _UNSUPPORTED_REST_S if isinstance(error, Unsupported) else _REST_S)
            return
        finally:
            self._opening -= 1
        self.open[daemon], queue.on_end = queue, partial(self._rest, daemon, _REST_S)
        if not self._ticking:
            await self._tick()

    def _rest(self, daemon: DaemonAddress, rest_s: float) -> None:
        self._resting_until[daemon] = trio.current_time() + rest_s
        self.open.pop(daemon, None)
        self.routes.clear()

    async def _tick(self) -> None:
        self._ticking = True
        try:
            while self.open:
                await trio.sleep(_TICK_S)
                self.routes.clear()
                self._devices.refresh_if_old()
                depth = sum(queue.seconds for queue in self.open.values()) / _TICK_S
                self.poller.spin_s = _SPIN_S if depth >= _DEEP else 0.0
                for queue in list(self.open.values()):
                    queue.tick(self._devices.note_slow, self._endpoint.meter)
        finally:
            self._ticking, self.poller.spin_s = False, 0.0
            while self.open:
                self.open.popitem()[1].close()

    async def _dial(self, daemon: DaemonAddress) -> _Queue:
        addresses = [Address.parse(text, STORAGE_PORT) for text in daemon[0]]
        stream = await dial_any(self._endpoint, addresses, False, daemon[1])
        with contextlib.ExitStack() as undo, trio.move_on_after(SILENCE_S):
            undo.callback(stream.close)
            assert isinstance(stream, TcpStream)
            frames, body = FramedStream(stream), codec.encode(OpenReadQueue())
            await frames.send(pack_frame(FrameKind.REQUEST, 1, body, code=OpenReadQueue.CODE))
            await frames.receive_body(header := await frames.receive_header())
            if header.kind != FrameKind.REPLY:
                raise Unsupported("the daemon has no read queues")
            queue = _Queue(*stream.parts)
            queue.begin(stream, self.poller)
            undo.pop_all()
            return queue
        raise Unreachable("the daemon did not answer")
