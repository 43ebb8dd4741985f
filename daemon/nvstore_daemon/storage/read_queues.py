"""Answering read queues (`protocol.read_queues`), with no task, frame or thread for each read.

C repeats the common case from the stores' own tables. A read that is unusual in any way is
declined, and comes back as a `Get`, which names the error and judges the drive.

A read holds a *place* from when it is taken until its reply is in the socket. A queue has 64 and a
tenant 256, which bounds the memory of peers that do not read, and keeps one tenant from filling a
drive. No device has more than 128 of the 512 reads in flight, so one that hangs leaves room for
others. Requests beyond all that stay in their sockets, and the queues that wait take turns.
"""

import functools
import math
import weakref

import trio

from nvstore.base.errors import Unsupported
from nvstore.base.polling import Poller
from nvstore.protocol import grants
from nvstore.protocol.extents import DeviceId
from nvstore.protocol.read_queues import OpenReadQueue
from nvstore.protocol.request import Done
from nvstore.rpc.client import Endpoint
from nvstore.rpc.server import STALL_S, Call, Tenant
from nvstore.rpc.transport import Stream, TcpStream
from nvstore_daemon.storage import _read_queues
from nvstore_daemon.storage.devices import LocalDevices
from nvstore_daemon.storage.format.records import MAX_COPY_BLOCKS
from nvstore_daemon.storage.store import Tables
from nvstore_daemon.storage.tenants import TenantAccess

SHARE_BYTES = 4

_REMEMBERED_GRANTS = 16384


@functools.lru_cache(_REMEMBERED_GRANTS)
def judge(signer: bytes, grant: bytes, extent: bytes) -> bytes:
    """Pack `grants.readable` for C, which compares the time and the blocks at each read."""
    expires_s, blocks = grants.readable(signer, grant, extent)
    bits = (blocks & (1 << MAX_COPY_BLOCKS) - 1).to_bytes(MAX_COPY_BLOCKS // 8, "little")
    return expires_s.to_bytes(8, "little") + bits


class _Queue(_read_queues.Queue):
    scope: trio.CancelScope

    def end(self) -> None:
        self.scope.cancel()

    def stall(self, stalled: bool) -> None:
        self.scope.deadline = trio.current_time() + STALL_S if stalled else math.inf


class ServedReadQueues:
    def __init__(
        self,
        endpoint: Endpoint,
        devices: LocalDevices,
        tenants: TenantAccess,
        nursery: trio.Nursery,
    ) -> None:
        self._meter = endpoint.meter
        self._devices = devices
        self._tenants = tenants
        self._poller = Poller(nursery)
        self._shares: weakref.WeakKeyDictionary[Tenant, bytearray] = weakref.WeakKeyDictionary()
        self._engine: _read_queues.Engine | None = None
        self._lent: dict[DeviceId, tuple[int, Tables]] = {}

    def lend_stores(self) -> None:
        """Let the engine read from every store that can be read so, new ones included."""
        for store in self._devices.stores.values():
            if store.id not in self._lent and (tables := store.tables()):
                taken = {number for number, _ in self._lent.values()}
                self._lent[store.id] = min(set(range(len(taken) + 1)) - taken), tables
                store.on_failure = functools.partial(self._lent.pop, store.id, None)

    async def open(self, call: Call, request: OpenReadQueue) -> Done:
        self._engine = self._engine or self._new_engine()
        call.successor = functools.partial(self._serve, self._engine, call)
        return Done()

    def _new_engine(self) -> _read_queues.Engine:
        self.lend_stores()
        if not self._lent:
            raise Unsupported("no device here can serve a read queue")
        try:
            engine = _read_queues.Engine(self._lent, self._tenants.passes, judge)
        except OSError as error:
            raise Unsupported(f"a read queue needs Linux AIO: {error.strerror}") from None
        self._poller.watch(engine.bell, engine.collect)
        self._poller.after_turn = functools.partial(self._count, engine)
        return engine

    async def _serve(self, engine: _read_queues.Engine, call: Call, stream: Stream) -> None:
        assert isinstance(stream, TcpStream)
        if (descriptor := stream.fileno()) < 0:
            return
        share = self._shares.setdefault(call.tenant, bytearray(SHARE_BYTES))
        queue = _Queue(*stream.parts, call.peer.token or None, share)
        on_ready = functools.partial(engine.on_ready, queue)
        with trio.CancelScope() as queue.scope:
            self._poller.watch(descriptor, on_ready)
            try:
                await trio.sleep_forever()
            finally:
                self._poller.forget(descriptor, on_ready)
                on_ready(True)

    def _count(self, engine: _read_queues.Engine) -> None:
        if reads := engine.reads:
            self._devices.client_requests += reads
            if self._meter:
                mean_s = engine.seconds / reads
                self._meter.served("ReadQueue", mean_s, 0, engine.size_bytes, "", reads)
            engine.reads, engine.size_bytes, engine.seconds = 0, 0, 0.0
