"""Storing a file's bytes without the metadata server, for another process to commit.

The process that holds the lease lends keys (`Reservation.lend`). Whoever has the loan stores bytes
with a `StreamWriter` and hands back what it describes, and the lender passes that to `Bulk`.
"""

import trio

from nvstore.base.buffers import Bytes
from nvstore.base.errors import Error, InvalidArgument
from nvstore.extents.devices import Devices
from nvstore.extents.keys import LentKeys
from nvstore.extents.put import Contents, extents_in_a_stripe, store_stripe
from nvstore.extents.runs import RunPlan, lanes_for, least_extent_bytes
from nvstore.fs.batch import WriteBatch
from nvstore.protocol.extents import Extent
from nvstore.protocol.layout import Layout
from nvstore.protocol.limits import EXTENT_BYTES, WINDOW_BYTES
from nvstore.protocol.runs import Run, Stored
from nvstore.protocol.slices import Slice

_EXTENTS_AT_ONCE = 16


class StreamWriter:
    """Writes come in rising order and never overlap. The first failure fails every later call.

    `writers` is how many streams the whole job has at once: the more, the fewer devices each uses.
    """

    def __init__(
        self,
        devices: Devices,
        keys: LentKeys,
        layout: Layout,
        nursery: trio.Nursery,
        writers: int = 1,
        extent_bytes: int = EXTENT_BYTES,
    ) -> None:
        assert WINDOW_BYTES % extent_bytes == 0
        self._devices, self._keys, self._layout, self._nursery = devices, keys, layout, nursery
        self._writers, self._extent_bytes = writers, extent_bytes
        self._end = 0
        self._filling = WriteBatch(0.0)
        self._stripe: list[tuple[WriteBatch, int]] = []
        """Sealed batches that wait for more, each with its number in `_plan`."""
        self._plan: RunPlan | None = None
        self._sealed: list[tuple[WriteBatch, RunPlan | None]] = []
        self._sending: dict[trio.CancelScope, int] = {}
        self._sent = trio.Event()
        self._failure: Error | None = None

    async def write(self, offset: int, data: Bytes) -> None:
        """`data` must not change until `flush`, `finish` or `abandon` has returned."""
        self._check()
        if offset < self._end:
            raise InvalidArgument("a stream's writes must come in rising order")
        rest, self._end = memoryview(data), offset + len(data)
        while rest:
            # Extents that end with their window are read in one piece.
            to_edge = self._extent_bytes - offset % self._extent_bytes
            count = min(len(rest), to_edge, self._extent_bytes - self._filling.size_bytes)
            self._filling.add(offset, rest[:count])
            rest, offset = rest[count:], offset + count
            at_edge = count == to_edge and len(self._filling.ranges) == 1
            full = self._filling.size_bytes == self._extent_bytes or not self._filling.room_bytes
            if full or (at_edge and 2 * self._filling.size_bytes >= self._extent_bytes):
                await self._seal()

    async def flush(self) -> None:
        """Return once all that was written is durable."""
        await self._seal()
        self._send_stripe()
        await self._wait_until_sending(0)
        self._check()

    async def finish(self) -> Stored:
        await self.flush()
        runs, extents, slices = list[Run](), list[Extent](), list[Slice]()
        row: list[Extent] = []
        start, end, current = 0, 0, None
        for batch, plan in self._sealed:
            assert batch.extent is not None
            member = plan if plan and plan.holds(batch.extent) else None
            if current and (member is not current or batch.low != end):
                runs.append(current.describe(start, row))
                current = None
            if member is None:
                extents.append(batch.extent)
                slices += batch.slices()
                continue
            if current is None:
                start, row, current = batch.low, [], member
            row.append(batch.extent)
            end = batch.high
        if current:
            runs.append(current.describe(start, row))
        return Stored(tuple(runs), tuple(extents), tuple(slices))

    async def abandon(self) -> None:
        """Return once nothing reads the caller's memory. It cannot be cancelled."""
        self._fail(Error("the stream was abandoned"))
        with trio.CancelScope(shield=True):
            await self._wait_until_sending(0)

    async def _seal(self) -> None:
        if not self._filling.size_bytes:
            return
        await self._wait_until_sending(_EXTENTS_AT_ONCE - 1)
        await self._devices.prepare()
        self._check()
        batch, self._filling = self._filling, WriteBatch(0.0)
        fits = batch.size_bytes >= least_extent_bytes(self._layout)
        large = 2 * batch.size_bytes >= self._extent_bytes
        room = self._plan is not None and not self._plan.is_full
        if len(batch.ranges) > 1 or not fits or not (large or room):
            self._sealed.append((batch, None))
            self._start([(batch, 0)], None)
            return
        if self._plan is None or not room:
            self._send_stripe()
            lanes = lanes_for(self._layout, len(self._devices.by_id), self._writers)
            self._plan = RunPlan(self._keys.new_run(), self._layout, lanes)
        self._sealed.append((batch, self._plan))
        self._stripe.append((batch, self._plan.next_number()))
        if len(self._stripe) >= extents_in_a_stripe(self._layout):
            self._send_stripe()

    def _send_stripe(self) -> None:
        if self._stripe:
            self._start(self._stripe, self._plan)
            self._stripe = []

    def _start(self, stripe: list[tuple[WriteBatch, int]], plan: RunPlan | None) -> None:
        self._sending[scope := trio.CancelScope()] = len(stripe)
        self._nursery.start_soon(self._send, stripe, plan, scope)

    async def _send(
        self, stripe: list[tuple[WriteBatch, int]], plan: RunPlan | None, scope: trio.CancelScope
    ) -> None:
        try:
            with scope:
                contents = [Contents(self._keys, batch.buffers, n) for batch, n in stripe]
                extents = await store_stripe(self._devices, contents, self._layout, plan)
                for (batch, _), extent in zip(stripe, extents, strict=True):
                    batch.extent = extent
        except Error as error:
            self._fail(error)
        finally:
            for batch, _ in stripe:
                batch.buffers.clear()
            del self._sending[scope]
            self._sent.set()
            self._sent = trio.Event()

    async def _wait_until_sending(self, most: int) -> None:
        while sum(self._sending.values()) > most:
            await self._sent.wait()

    def _fail(self, error: Error) -> None:
        self._failure = self._failure or error.again()  # Its traceback would pin the payload.
        for batch, _ in self._stripe:
            batch.buffers.clear()
        self._filling, self._stripe = WriteBatch(0.0), []
        for scope in self._sending:
            scope.cancel()

    def _check(self) -> None:
        if self._failure is not None:
            raise self._failure.again()
