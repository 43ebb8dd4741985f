"""A mount's unsent changes, in the order in which they will become durable.

    draft ── close, 0.3 s, or somebody looks ──▶ batch ── 0.15 s, full, or awaited ──▶ server

A draft is a new file, or more bytes at the end of one, that is still being written. It joins a
batch as one change, with its name, bytes, mode and times, so a crash does not leave half of it. A
batch is one extent and one transaction, and is sent only when the one before has been committed.

Invariant: when a batch is lost, so is everything after it. The server's state is thus always one
that the programs passed through. Each checkpoint round counts on its own: its abort refuses its
changes, which is no reason to lose others.
"""

import contextlib
import itertools
import math
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import trio

from nvstore.base.buffers import Bytes
from nvstore.base.checksum import BLOCK_BYTES, blocks_for
from nvstore.base.errors import Error, Misplaced
from nvstore.extents.placement import PLACEMENT_TRIES
from nvstore.extents.put import store
from nvstore.fs.pending import Key, Pending
from nvstore.fs.writer import WriteBuffers
from nvstore.protocol.delegation import MAX_CHANGES, Applied, ApplyChanges, Change, ChangeKind, Room
from nvstore.protocol.limits import EXTENT_BYTES

DRAFT_S = 0.3
_BATCH_S = 0.15
_MOST_CHANGES, _MOST_BYTES = 4 * MAX_CHANGES, 4 * EXTENT_BYTES
"""More would not be durable within half a second."""
_STALLED_S = 1.0
_ZEROS = memoryview(bytes(BLOCK_BYTES))


class LostChanges(NamedTuple):
    error: Error
    round: int
    inodes: set[int]
    acknowledged: bool
    """Some of it belongs to calls that have returned, and to no file that is still open."""


@dataclass(slots=True, eq=False)
class PendingChange:
    change: Change
    round: int
    touched: list[Key]
    start: int
    opened_at: float
    data: bytearray = field(default_factory=bytearray)


@dataclass(slots=True, eq=False)
class ChangeBatch:
    round: int
    opened_at: float
    changes: list[Change] = field(default_factory=list)
    touched: list[Key] = field(default_factory=list)
    versions: dict[int, int] = field(default_factory=dict)
    buffers: list[Bytes] = field(default_factory=list)
    filled_bytes: int = 0
    data_bytes: int = 0
    last_readers: object = None
    acknowledged: bool = False
    due: bool = False
    closed: bool = False
    ended: trio.Event = field(default_factory=trio.Event)
    error: Error | None = None

    @property
    def made(self) -> list[int]:
        return [change.inode for change in self.changes if change.kind == ChangeKind.MAKE]

    def place(self, data: Bytes, readers: object) -> int:
        """A read costs whole blocks, and a grant shows them. So two files share one only if that
        makes neither dearer to read, and the same users may read both."""
        within = self.filled_bytes % BLOCK_BYTES
        dearer = blocks_for(within + len(data)) > blocks_for(len(data))
        if within and (dearer or readers != self.last_readers):
            self.extend(_ZEROS[within:])
        self.last_readers = readers
        return self.extend(data)

    def extend(self, data: Bytes) -> int:
        self.buffers.append(data)
        self.filled_bytes += len(data)
        return self.filled_bytes - len(data)


class Journal:
    def __init__(self, pending: Pending, shared: WriteBuffers, is_lazy: Callable[[int], bool]):
        """`is_lazy` says whether a round's changes, or others for 0, are answered unsent."""
        self.drafts: dict[int, PendingChange] = {}
        self.data_bytes = 0
        self.on_room: Callable[[Room], None] = lambda _: None
        self.on_loss: Callable[[LostChanges], None] = lambda _: None
        self._pending = pending
        self._shared = shared
        self._is_lazy = is_lazy
        self._batches: deque[ChangeBatch] = deque()
        self._sending = False

    @property
    def is_empty(self) -> bool:
        return not (self._batches or self.drafts)

    @property
    def is_stalled(self) -> bool:
        return bool(self._batches) and trio.current_time() > self._batches[0].opened_at + _STALLED_S

    @property
    def is_sending(self) -> bool:
        return bool(self._batches)

    def batches_of(self, inode: int) -> list[ChangeBatch]:
        """Those that make the inode, or add to it."""
        return [batch for batch in self._batches if inode in batch.versions]

    def fits(self, size_bytes: int = 0) -> bool:
        """Whether there is room for one more call's changes, and so many bytes."""
        if sum(len(batch.changes) for batch in self._batches) + len(self.drafts) >= _MOST_CHANGES:
            return False
        budget = self._shared.budget
        has_memory = budget.free_bytes >= size_bytes and not budget.contended
        return not size_bytes or (has_memory and self.data_bytes < _MOST_BYTES)

    def add(self, changes: list[Change], round_id: int) -> ChangeBatch:
        """Take up to three changes, which have just been made in `pending`."""
        batch = self._batch_for(round_id, len(changes), 0)
        batch.touched += self._pending.take_touched()
        batch.changes += changes
        if changes[0].kind == ChangeKind.MAKE:
            self._note_version(batch, changes[0].inode)
        return batch

    def start_draft(self, change: Change, round_id: int, start: int) -> PendingChange:
        touched = self._pending.take_touched()
        draft = self.drafts[change.inode] = PendingChange(
            change, round_id, touched, start, trio.current_time()
        )
        return draft

    def write(self, draft: PendingChange, offset: int, data: Bytes) -> bool:
        """Return False if it would leave a hole, or does not fit."""
        at, size_bytes = offset - draft.start, len(draft.data)
        grown = max(0, at + len(data) - size_bytes)
        fits = 0 <= at <= size_bytes and size_bytes + grown <= EXTENT_BYTES
        if not (fits and self._shared.budget.try_take(grown)):
            return False
        draft.data[at : at + len(data)] = data
        self.data_bytes += grown
        return True

    def seal(self, inode: int) -> None:
        """Move an inode's draft, if it has one, to the end of the last batch."""
        if (draft := self.drafts.pop(inode, None)) is None:
            return
        attr, first, data = self._pending.attrs[inode], draft.change, draft.data
        batch = self._batch_for(draft.round, 1, len(data))
        batch.opened_at = min(batch.opened_at, draft.opened_at + DRAFT_S - _BATCH_S)
        batch.touched += draft.touched
        batch.data_bytes += len(data)
        self._note_version(batch, inode)
        last = batch.changes[-1] if batch.changes else None
        if first.kind == ChangeKind.MAKE:
            rights = (attr.mode, attr.uid, attr.gid)
            offset = batch.place(data, (first.parent, rights)) if data else 0
            times = (attr.atime_ns, attr.mtime_ns, attr.ctime_ns)
            where = (ChangeKind.MAKE, first.at_ns, inode, first.parent, first.name)
            batch.changes.append(Change(*where, *rights, *times, b"", len(data), offset))
        elif last and (last.kind, last.inode) == (ChangeKind.APPEND, inode):
            batch.extend(data)
            size_bytes = last.size_bytes + len(data)
            batch.changes[-1] = replace(last, at_ns=attr.ctime_ns, size_bytes=size_bytes)
        else:
            offset = batch.place(data, inode)
            batch.changes.append(
                replace(first, at_ns=attr.ctime_ns, size_bytes=len(data), extent_offset=offset)
            )

    def seal_around(self, inodes: Collection[int] | None) -> None:
        """Seal the drafts of these files and in these directories, or all."""
        for inode, draft in list(self.drafts.items()):
            if inodes is None or inode in inodes or draft.change.parent in inodes:
                self.seal(inode)

    def send_old(self) -> None:
        now = trio.current_time()
        for inode in [i for i, draft in self.drafts.items() if now - draft.opened_at >= DRAFT_S]:
            self.seal(inode)
        if any(now - batch.opened_at >= _BATCH_S for batch in self._batches):
            self.hurry()

    def hurry(self) -> None:
        for batch in self._batches:
            batch.due = True
        self._start_sending()

    async def drain(self) -> None:
        """Return once the batches so far are committed or lost. Drafts stay."""
        if self._batches:
            self.hurry()
            for batch in list(self._batches):
                await batch.ended.wait()

    async def await_room(self) -> bool:
        """Wait for one batch, if there is any, or until it has stalled."""
        if not self._batches:
            return False
        self.hurry()
        with trio.move_on_after(math.inf if self.is_stalled else _STALLED_S):
            await self._batches[0].ended.wait()
        return True

    def lose_all(self, error: Error) -> None:
        rounds = [one.round for one in self._batches] + [one.round for one in self.drafts.values()]
        for round_id in dict.fromkeys(rounds):
            self._lose(round_id, error)

    def _note_version(self, batch: ChangeBatch, inode: int) -> None:
        batch.versions[inode] = self._pending.attrs[inode].data_version

    def _batch_for(self, round_id: int, changes: int, size_bytes: int) -> ChangeBatch:
        last = self._batches[-1] if self._batches else None
        if (
            last is None
            or last.closed
            or last.round != round_id
            or len(last.changes) + changes > MAX_CHANGES
            or len(last.buffers) > 2 * MAX_CHANGES
            or blocks_for(last.filled_bytes) * BLOCK_BYTES + size_bytes > EXTENT_BYTES
        ):
            self.hurry()
            self._batches.append(last := ChangeBatch(round_id, trio.current_time()))
        last.acknowledged |= self._is_lazy(round_id)
        return last

    def _start_sending(self) -> None:
        if self._batches and not self._sending:
            self._sending = True
            self._shared.nursery.start_soon(self._send_due)

    async def _send_due(self) -> None:
        try:
            while self._batches and (batch := self._batches[0]).due:
                batch.closed = True
                try:
                    applied = await self._send(batch)
                except Error as error:
                    if not batch.ended.is_set():
                        self._lose(batch.round, error)
                    continue
                if not batch.ended.is_set():
                    self._pending.settle(batch.touched, batch.made, batch.versions, applied.stamp)
                    self._retire(batch)
                    self.on_room(applied.room)
        finally:
            self._sending = False

    async def _send(self, batch: ChangeBatch) -> Applied:
        lease, devices = self._shared.lease, self._shared.devices
        with contextlib.closing(lease.keys.reserve()) as keys:
            for tries in itertools.count(1):
                extent = None
                if batch.buffers:
                    extent = await store(devices, keys, batch.buffers, lease.granted.layout)
                try:
                    request = ApplyChanges(tuple(batch.changes), extent)
                    return await lease.call(request, only_under=keys.lease)
                except Misplaced:
                    if tries == PLACEMENT_TRIES:
                        raise
                await devices.await_new_map()
        raise AssertionError("the last try returns or raises")

    def _lose(self, round_id: int, error: Error) -> None:
        lost = [batch for batch in self._batches if batch.round == round_id]
        acknowledged = any(batch.acknowledged for batch in lost)
        inodes = {change.inode for batch in lost for change in batch.changes}
        for batch in lost:
            self._pending.drop(batch.touched, batch.made)
            batch.error = error
            self._retire(batch)
        for inode in [i for i, draft in self.drafts.items() if draft.round == round_id]:
            draft = self.drafts.pop(inode)
            self._pending.drop(draft.touched, [inode])
            self._shared.lease.holds.admit([inode])
            self._shared.budget.give(len(draft.data))
            self.data_bytes -= len(draft.data)
            inodes.add(inode)
        self.on_loss(LostChanges(error, round_id, inodes, acknowledged))

    def _retire(self, batch: ChangeBatch) -> None:
        self._batches.remove(batch)
        self._shared.lease.holds.admit(batch.made)
        self._shared.budget.give(batch.data_bytes)
        self.data_bytes -= batch.data_bytes
        batch.ended.set()
