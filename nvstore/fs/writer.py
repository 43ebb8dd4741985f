"""Writing one file: batches are stored side by side, and committed in order.

Once a batch is lost, so is every later one: committing them would leave a hole where
acknowledged bytes should be.

Large batches that follow each other in the file are planned as a run (`protocol.runs`). Once stored
they wait for the rest of it, so that 64 share one commit, unless someone waits for them or time
runs out. The write buffer is smaller than a run, so when it runs short they give up their bytes. If
the commit then finds a copy misplaced, the extent is read back from the devices.
"""

import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import trio

from nvstore.base.buffers import Budget, Bytes
from nvstore.base.errors import Error, FileTooLarge, Misplaced
from nvstore.base.units import MIB, format_size
from nvstore.extents import mending
from nvstore.extents.devices import Devices
from nvstore.extents.placement import PLACEMENT_TRIES
from nvstore.extents.put import Contents, extents_in_a_stripe, store_stripe
from nvstore.extents.runs import RunPlan, lanes_for, least_extent_bytes
from nvstore.fs.batch import GATHER_BYTES, PlannedRun, WriteBatch
from nvstore.fs.lease import Lease
from nvstore.fs.merging import COPIES, Merging, Patch
from nvstore.fs.metadata import Metadata
from nvstore.fs.reader import Reader
from nvstore.protocol.extents import Extent, split_key
from nvstore.protocol.files import Commit, Committed
from nvstore.protocol.limits import EXTENT_BYTES, MAX_FILE_BYTES, WINDOW_BYTES
from nvstore.protocol.runs import MAX_RUN_EXTENTS, CommitStored, Stored
from nvstore.protocol.slices import APPEND

ATOMIC_BYTES = MIB
"""A write up to this size goes into one commit, so no reader sees half of it."""

_LINGER_S = 0.4
_GATHER_S = 0.008
"""While many batches are on their way, the first waits this long for others to share its commit."""
_RUN_S, _STAGED_RUN_S = 0.7, 15.0
"""How long a stored batch waits for the rest of its run. Nobody waits to see a staged one."""
_MOST_UNCOMMITTED = 3 * MAX_RUN_EXTENTS
"""Up to this many batches, lent bytes and those of runs make room for more once they are stored."""
_STRIPE_S = 0.03
"""How long a full batch of a coded volume waits for others to share its requests."""
_STRIPES_AT_ONCE = 4
_SLICES_PER_COMMIT = 2048


@dataclass(slots=True)
class WriteBuffers:
    """What all of a client's writers share."""

    lease: Lease
    metadata: Metadata
    devices: Devices
    budget: Budget
    nursery: trio.Nursery
    filling: dict["Writer", WriteBatch] = field(default_factory=dict)

    @property
    def batches_in_a_stripe(self) -> int:
        fitting = self.budget.total_bytes // _STRIPES_AT_ONCE // EXTENT_BYTES
        return min(fitting, extents_in_a_stripe(self.lease.granted.layout))

    async def make_room(self, size_bytes: int) -> None:
        """Wait for memory, first sending the largest batches if those still filling hog it."""
        waiting_bytes = sum(batch.charged_bytes for batch in self.filling.values())
        for writer in sorted(self.filling, key=lambda writer: -self.filling[writer].size_bytes):
            if waiting_bytes <= self.budget.total_bytes // 2:
                break
            waiting_bytes -= self.filling[writer].charged_bytes
            writer.seal()
        await self.budget.take(size_bytes)

    def seal_old(self) -> None:
        """Other nodes see a write within two seconds, though nobody syncs it."""
        limit = trio.current_time() - _LINGER_S
        for writer in [w for w, batch in self.filling.items() if batch.opened_at < limit]:
            writer.seal()


@dataclass(slots=True)
class _Stripe:
    """Batches that are stored together. More may join until it is closed."""

    batches: list[WriteBatch] = field(default_factory=list)
    closed: trio.Event = field(default_factory=trio.Event)


class Writer:
    def __init__(
        self,
        inode: int,
        shared: WriteBuffers,
        on_commit: Callable[[Committed, list[Extent]], None],
        on_loss: Callable[[Error], None],
        staged: bool = False,
    ) -> None:
        self._run_s = _STAGED_RUN_S if staged else _RUN_S
        self._inode = inode
        self._shared = shared
        self._on_commit = on_commit
        self._on_loss = on_loss
        self._batches: deque[WriteBatch] = deque()
        self._stripe: _Stripe | None = None
        self._run: PlannedRun | None = None
        """The one that the next batch may join."""
        self._changed = trio.Event()
        self._committing = False
        self._merging = trio.StrictFIFOLock()
        self._loss: Error | None = None

    @property
    def dirty(self) -> bool:
        return bool(self._batches)

    def touches(self, start: int, end: int) -> bool:
        return bool(self._batches) and any(batch.touches(start, end) for batch in self._batches)

    def try_write(self, offset: int, data: Bytes) -> bool:
        """Like `write`, if that would not have to wait."""
        if not 0 < len(data) <= ATOMIC_BYTES or not self._shared.budget.try_take(len(data)):
            return False
        self._gather(offset, data)
        return True

    async def write(self, offset: int, data: Bytes, lent: bool = False) -> None:
        """Take `data`, which must not change until it is committed, at an offset or at APPEND."""
        if offset + len(data) > MAX_FILE_BYTES:
            raise FileTooLarge(f"a file can be at most {format_size(MAX_FILE_BYTES)}")
        if len(data) <= ATOMIC_BYTES:
            await self._add(offset, data, lent)
            return
        rest = memoryview(data)
        while rest:
            filling = self._shared.filling.get(self)
            count = (filling and filling.room_bytes) or EXTENT_BYTES
            if offset != APPEND:  # Extents that end with their window are read in one piece.
                count = min(count, WINDOW_BYTES - offset % WINDOW_BYTES)
            await self._add(offset, rest[:count], lent)
            if len(rest) > count:
                self.seal()
            rest, offset = rest[count:], offset if offset == APPEND else offset + count

    async def patch(self, reader: Reader, patch: Patch) -> None:
        """Take up to `ATOMIC_BYTES` of a mapping's pages, of which only the changes count."""
        shared, size_bytes = self._shared, len(patch.after)
        await self._charge(COPIES * size_bytes)
        batch = shared.filling.get(self)
        fits = batch and batch.merging and batch.room_bytes >= size_bytes
        if batch is None or not fits or batch.touches(patch.offset, patch.end):
            batch = self._open_batch()
        batch.merging = batch.merging or Merging(
            self._inode, reader, shared.lease, shared.metadata, shared.devices, batch.committed, []
        )
        batch.merging.patches.append(patch)
        batch.add(patch.offset, patch.after)
        if not batch.room_bytes:
            self.seal()

    async def drain(self) -> None:
        """Return once all that was written before is committed, or raise why it is lost."""
        if self._batches:
            self.seal()
            self._close_stripe()
            self._hurry(self._batches[-1])
            await self._batches[-1].committed.get()

    async def drain_in_turn(self) -> None:
        """Like `drain`, but calls that overlap share a commit, as the batch fills meanwhile."""
        if self._batches:
            self._hurry(last := self._batches[-1])
            async with self._merging:
                if self._shared.filling.get(self) is last:
                    self.seal()
                self._close_stripe()
                await last.committed.get()

    def seal(self) -> None:
        shared = self._shared
        if not (batch := shared.filling.pop(self, None)):
            return
        alone = batch.size_bytes < EXTENT_BYTES // 2 or bool(batch.merging)
        self._plan(batch, is_last=alone)
        self._changed.set()
        if alone or (self._stripe and self._stripe.batches[0].planned is not batch.planned):
            self._close_stripe()
        if self._stripe is None:
            self._stripe = _Stripe()
            shared.nursery.start_soon(self._send, self._stripe)
        self._stripe.batches.append(batch)
        if alone or len(self._stripe.batches) >= shared.batches_in_a_stripe:
            self._close_stripe()

    def lose(self, error: Error) -> None:
        """Drop all that is not committed."""
        self._shared.filling.pop(self, None)
        self._close_stripe()
        self._loss = error.again()
        while self._batches:
            batch = self._batches.popleft()
            batch.scope.cancel()
            self._retire(batch)
            batch.committed.reject(self._loss)
        self._changed.set()
        self._on_loss(self._loss)

    async def _add(self, offset: int, data: Bytes, lent: bool) -> None:
        if data:
            await self._charge(len(data))
            self._gather(offset, data, lent)

    async def _charge(self, size_bytes: int) -> None:
        shared, earlier_loss = self._shared, self._loss
        if not shared.budget.try_take(size_bytes):
            await shared.make_room(size_bytes)
            if self._loss is not None and self._loss is not earlier_loss:
                shared.budget.give(size_bytes)
                raise self._loss.again()

    def _open_batch(self) -> WriteBatch:
        self.seal()
        batch = self._shared.filling[self] = WriteBatch(trio.current_time())
        self._batches.append(batch)
        return batch

    def _gather(self, offset: int, data: Bytes, lent: bool = False) -> None:
        batch = self._shared.filling.get(self)
        if batch is None or batch.merging or batch.room_bytes < len(data):
            batch = self._open_batch()
        batch.add(offset, data)
        batch.lent_bytes += len(data) * (lent and len(data) >= GATHER_BYTES)
        if not batch.room_bytes:
            self.seal()

    def _plan(self, batch: WriteBatch, is_last: bool) -> None:
        """Give a sealed batch its place in a run, if it can have one."""
        granted, run, self._run = self._shared.lease.granted, self._run, None
        whole = len(batch.ranges) == 1 and not batch.merging and not granted.block
        if not whole or batch.size_bytes < least_extent_bytes(granted.layout):
            return
        if run is None or run.end != batch.low:
            if is_last:
                return
            keys = self._shared.lease.keys.reserve()
            plan = RunPlan(keys.new_run(), granted.layout, lanes_for(granted.layout))
            run = PlannedRun(plan, keys, 0)
        batch.planned, batch.number = run, run.plan.next_number()
        run.end = APPEND if batch.low == APPEND else batch.high
        self._run = None if is_last or run.plan.is_full else run

    def _hurry(self, batch: WriteBatch) -> None:
        batch.awaited = True
        self._changed.set()

    def _close_stripe(self) -> None:
        if self._stripe is not None:
            self._stripe.closed.set()
            self._stripe = None

    async def _send(self, stripe: _Stripe) -> None:
        if stripe is self._stripe:
            with trio.move_on_after(_STRIPE_S):
                await stripe.closed.wait()
            if stripe is self._stripe:
                self._close_stripe()
        first = stripe.batches[0]  # They are lost together, so it stands for all.
        if first.committed.settled:
            return
        for batch in stripe.batches:
            batch.keys = self._shared.lease.keys.reserve()
        try:
            with first.scope:
                await self._store(stripe.batches)
        except Error as error:
            if not first.committed.settled:
                self.lose(error)
        if not first.committed.settled and len(self._batches) <= _MOST_UNCOMMITTED:
            for batch in stripe.batches:
                self._release(batch)
        self._changed.set()
        if not self._committing:
            self._committing = True
            try:
                while ready := self._ready():
                    await self._commit_or_wait(ready)
            finally:
                self._committing = False

    def _release(self, batch: WriteBatch) -> None:
        budget, batch.released_bytes = self._shared.budget, batch.lent_bytes
        is_short = budget.free_bytes < budget.total_bytes // 2
        if is_short and batch.planned and batch.size_bytes - batch.lent_bytes >= GATHER_BYTES:
            batch.buffers, batch.released_bytes = [], batch.size_bytes
        budget.give(batch.released_bytes)

    async def _commit_or_wait(self, ready: list[WriteBatch]) -> None:
        first = ready[0]
        if self._is_worth_waiting(ready):
            self._changed = trio.Event()
            with trio.move_on_at(first.stored_at + self._run_s):
                await self._changed.wait()
            return
        if len(ready) < len(self._batches) // 3 and not (first.merging or first.run):
            await trio.sleep(_GATHER_S)
        if ready := self._ready():
            await (self._merge(ready[0]) if ready[0].merging else self._commit(ready))

    def _is_worth_waiting(self, ready: list[WriteBatch]) -> bool:
        """Whether they are all of one run, and more of it is on its way or may be."""
        run = ready[0].run
        if run is None or trio.current_time() >= ready[0].stored_at + self._run_s:
            return False
        if any(batch.awaited or batch.planned is not run for batch in ready):
            return False
        if ready[-1].number == run.plan.count - 1:
            return run is self._run
        return self._batches[len(ready)].extent is None

    async def _store(self, batches: list[WriteBatch]) -> None:
        if (merging := batches[0].merging) and batches[0].keys:
            await merging.prepare(batches[0].keys)
            return
        stripe = [Contents(one.keys, one.buffers, one.number) for one in batches if one.keys]
        # A plan's keys serve for one try.
        shared, run = self._shared, None if batches[0].extent else batches[0].planned
        layout = shared.lease.granted.layout
        extents = await store_stripe(shared.devices, stripe, layout, run.plan if run else None)
        for batch, extent in zip(batches, extents, strict=True):
            batch.extent, batch.stored_at = extent, trio.current_time()
            batch.run = run if run and run.plan.holds(extent) else None

    def _ready(self) -> list[WriteBatch]:
        if self._batches and (merging := self._batches[0].merging):
            return [self._batches[0]] if merging.prepared else []
        stored = itertools.takewhile(lambda batch: batch.extent, self._batches)
        ready, ranges = list[WriteBatch](), 0
        for run, group in itertools.groupby(stored, lambda batch: batch.run):
            batches = list(group)
            if run and len(batches) > 1:  # A run has a commit to itself.
                return ready or batches
            for batch in batches:
                if (ranges := ranges + len(batch.ranges)) > _SLICES_PER_COMMIT:
                    return ready
                ready.append(batch)
        return ready

    async def _commit(self, batches: list[WriteBatch]) -> None:
        try:
            committed, extents = await self._offer(batches)
        except Error as error:
            if not batches[0].committed.settled:
                self.lose(error)
            return
        self._on_commit(committed, extents)
        taken = {piece.extent for piece in committed.slices}
        for batch in batches[: len(taken)]:
            if not batch.committed.settled:
                self._retire(self._batches.popleft())
                batch.committed.resolve(None)

    async def _merge(self, batch: WriteBatch) -> None:
        assert batch.merging is not None and batch.keys is not None
        try:
            await batch.merging.commit(batch.keys)
        except Error as error:
            if not batch.committed.settled:
                self.lose(error)
        if not batch.committed.settled:
            self._retire(self._batches.popleft())
            batch.committed.resolve(None)

    async def _offer(self, batches: list[WriteBatch]) -> tuple[Committed, list[Extent]]:
        for tries in itertools.count(1):
            extents = [batch.extent for batch in batches if batch.extent]
            try:
                if committed := await self._offer_as_run(batches, extents):
                    return committed, extents
                slices = tuple(piece for batch in batches for piece in batch.slices())
                request = Commit(self._inode, tuple(extents), slices, may_stop_short=True)
                lease = split_key(extents[0].id)[0]
                return await self._shared.metadata.call(request, only_under=lease), extents
            except Misplaced:
                if tries == PLACEMENT_TRIES:
                    raise
            await self._shared.devices.await_new_map()
            for batch in batches:
                if batch.committed.settled:
                    await batch.committed.get()  # It was lost meanwhile, and this raises why.
                await self._store_elsewhere(batch)
        raise AssertionError("the last try returns or raises")

    async def _offer_as_run(
        self, batches: list[WriteBatch], extents: list[Extent]
    ) -> Committed | None:
        """Return None if they have to be committed as extents of their own."""
        run = batches[0].run
        if run is None or len(batches) < 2 or any(batch.run is not run for batch in batches):
            return None
        part = run.plan.describe(batches[0].low, extents)
        request = CommitStored(self._inode, Stored((part,)))
        reply = await self._shared.metadata.call(request, only_under=run.keys.lease)
        if not reply.offsets:
            for batch in batches:
                batch.run = None
            return None
        slices = replace(part, offset=reply.offsets[0]).slices()
        return Committed(reply.facts, reply.previous_version, tuple(slices))

    async def _store_elsewhere(self, batch: WriteBatch) -> None:
        assert batch.extent is not None and batch.keys is not None
        devices, layout = self._shared.devices, self._shared.lease.granted.layout
        if batch.planned and not mending.is_misplaced(devices, batch.extent):
            return
        batch.run = None
        if batch.buffers:
            await self._store([batch])
        else:
            batch.extent = await mending.store_again(devices, batch.keys, batch.extent, layout)

    def _retire(self, batch: WriteBatch) -> None:
        batch.buffers = []
        self._shared.budget.give(batch.charged_bytes - batch.released_bytes)
        if batch.keys is not None:
            batch.keys.close()
        if (run := batch.planned) and batch.number == run.plan.count - 1:
            run.keys.close()
            self._run = None if self._run is run else self._run
