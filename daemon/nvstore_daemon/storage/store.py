"""One device in service: storing, reading and deleting copies, many at a time.

A copy is visible only once it is durable. Blocks are reused only once their release is durable
and their last reader has left. No call returns, even when cancelled, while a thread or a queued
write still holds the caller's buffer.
"""

import contextlib
import logging
from collections import OrderedDict
from collections.abc import Callable, Iterable, KeysView, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar, TypeVarTuple

import trio

from nvstore.base.checksum import BLOCK_BYTES
from nvstore.base.errors import (
    AlreadyExists,
    CopyMissing,
    Corrupt,
    DeviceFailed,
    NoSpace,
)
from nvstore.base.system import BriefWork, System
from nvstore.base.units import KIB
from nvstore.protocol.extents import RANGE, Key, Put
from nvstore.protocol.upkeep import BACKUP_KEY_PREFIX
from nvstore_daemon.storage import _xts, copies
from nvstore_daemon.storage.allocator import Allocator
from nvstore_daemon.storage.copies import Arrival
from nvstore_daemon.storage.disk import RawDisk, direct_access
from nvstore_daemon.storage.format import records
from nvstore_daemon.storage.format.records import StoredCopy
from nvstore_daemon.storage.format.superblock import SLOT_BLOCKS, Superblock
from nvstore_daemon.storage.index import Index, IndexChange
from nvstore_daemon.storage.read_health import ReadHealth, can_read

log = logging.getLogger(__name__)

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

CACHED_COPIES = 4096
"""How many checksum blocks a daemon keeps in memory."""

_GROUPED_BYTES = 256 * KIB
"""Up to this size, data is written with its group's records, which saves a thread hand-off."""
_BRIEF_BYTES = 64 * KIB
_BRIEF_READ_BYTES = 128 * KIB
_MAX_READS = 32
_MAX_WRITES = 8
_RETIRING_POLL_S = 0.05

Tables = tuple[
    int, dict[Key, bytes], dict[bytes, bytes], Callable[[bytes, bytes], None], _xts.Cipher | None
]
"""The descriptor, entries by key, blocks of checksums by entry, how to add one, and the cipher."""


def headroom_blocks(superblock: Superblock) -> int:
    """What only upkeep may fill: 1% or two whole extents, but at most an eighth of the device."""
    total = len(superblock.data_blocks)
    return min(max(total // 100, 2 * (records.MAX_COPY_BLOCKS + 1)), total // 8)


def capacity_bytes(superblock: Superblock) -> int:
    return (len(superblock.data_blocks) - headroom_blocks(superblock)) * BLOCK_BYTES


@dataclass(slots=True)
class _Group:
    """Changes that share one batch and one flush. The first caller to wait does the work."""

    change: IndexChange = field(default_factory=IndexChange)
    pieces: list[copies.DiskPiece] = field(default_factory=list)
    renews_index: bool = False
    has_leader: bool = False
    finished: trio.Event = field(default_factory=trio.Event)


class Store:
    def __init__(
        self,
        disk: RawDisk,
        system: System,
        index: Index,
        allocator: Allocator,
        cached_copies: int = CACHED_COPIES,
        sole_device: bool = False,
    ) -> None:
        self._threads = 0
        self.id = index.superblock.device
        self.name = disk.name
        self.capacity_bytes = capacity_bytes(index.superblock)
        self.problem = ""
        self.on_failure: Callable[[], object] = lambda: None
        self.read_errors = 0
        self.write_errors = 0
        self.read_health = ReadHealth()
        self.backup_keys = {key for key in index.entries if key.startswith(BACKUP_KEY_PREFIX)}
        self.new_keys: list[Key] = []
        """Stored since the agent last took them, to ask the metadata server about."""
        self.needs_inventory = False
        self._disk, self._system, self._index, self._allocator = disk, system, index, allocator
        self._headroom_blocks = headroom_blocks(index.superblock)
        self._group = _Group()
        self._committing = trio.StrictFIFOLock()
        self._unsealed_since: float | None = None
        self._to_probe: int | None = None
        """A block that was written, or a superblock after a failed read."""
        self._storing: dict[Key, trio.Event] = {}
        self._reads, self._writes = trio.Semaphore(_MAX_READS), trio.Semaphore(_MAX_WRITES)
        # These go by entry, not key: an entry names its blocks, and a deleted key may come again.
        self._being_read: dict[int, list[bytes]] = {}
        self._released: list[bytes] = []
        self._checksums: OrderedDict[bytes, bytes] = OrderedDict()
        self._cached_copies = cached_copies
        self.set_sole_device(sole_device)

    def set_sole_device(self, sole: bool) -> None:
        """With other devices to serve, the daemon must not wait on this one even briefly."""
        self._brief_work = BriefWork(self._system) if sole else None

    @property
    def keys(self) -> KeysView[Key]:
        return self._index.entries.keys()

    @property
    def witness(self) -> int:
        return self._index.witness

    @property
    def wrapped_key(self) -> bytes:
        """As both superblocks have it. Empty on a plain device."""
        return self._index.superblock.wrapped_key

    @property
    def used_bytes(self) -> int:
        return (len(self._index.superblock.data_blocks) - self._allocator.free_blocks) * BLOCK_BYTES

    def tables(self) -> Tables | None:
        """Lend read queues what they need, until `on_failure`. They change nothing themselves."""
        if self.problem or (access := direct_access(self._disk)) is None:
            return None
        descriptor, cipher = access
        return descriptor, self._index.entries, self._checksums, self._cache, cipher

    def describe(self, key: Key) -> StoredCopy | None:
        self._require_health()
        entry = self._index.entries.get(key)
        return records.unpack_entry(entry) if entry else None

    async def put(self, request: Put, data: memoryview) -> None:
        """Return once the copy is durable. `data` is whole blocks, aligned in memory."""
        await self.put_many([(request, data)])

    async def put_many(self, arrivals: Sequence[tuple[Put, memoryview]]) -> None:
        """Like `put` for each, or for none. Their keys differ."""
        while busy := [put.key for put, _ in arrivals if put.key in self._storing]:
            await self._storing[busy[0]].wait()
        self._require_health()
        if self.read_health.is_failing:
            raise DeviceFailed(f"{self.name} fails reads, and so takes no new data")
        checked = [Arrival.checked(put, data, self.name) for put, data in arrivals]
        if not (new := [one for one in checked if not self._holds(one)]):
            return
        upkeep = all(one.request.upkeep for one in new)
        room_blocks = self._allocator.free_blocks - (0 if upkeep else self._headroom_blocks)
        if sum(one.needed_blocks for one in new) > room_blocks:
            raise NoSpace(f"device {self.name} is full; delete data or add a device")
        stored = trio.Event()
        self._storing.update((one.request.key, stored) for one in new)
        try:
            with trio.CancelScope(shield=True):
                await self._store(new)
        finally:
            for one in new:
                del self._storing[one.request.key]
            stored.set()

    async def get(self, key: Key, first_block: int, into: memoryview, cached: bool = True) -> bytes:
        """Fill `into`, and return the stored checksums of those blocks for the reader to check."""
        ranges = RANGE.pack(0, first_block * BLOCK_BYTES, len(into))
        return await self.get_many([key], ranges, into, cached)

    async def get_many(
        self, keys: Sequence[Key], ranges: bytes, into: memoryview, cached: bool = True
    ) -> bytes:
        """Like `get` for each of the packed ranges in turn. One failure fails them all.

        Unless `cached`, checksums come from the device too.
        """
        self._require_health()
        try:
            entries = list(map(self._index.entries.__getitem__, keys))
        except KeyError as missing:
            raise CopyMissing(f"{self.name} does not hold key {missing.args[0].hex()}") from None
        known = list(map((self._checksums if cached else {}).get, entries))
        self._being_read[id(entries)] = entries
        try:
            read = partial(copies.read_ranges, self._disk, entries, known, ranges, into)
            checksums, fetched = await self._run(self._reads, len(into) <= _BRIEF_READ_BYTES, read)
        except Corrupt as error:
            self.read_errors += 1
            if isinstance(error.__cause__, OSError):
                self.read_health.note_failed_read(keys[0] if len(keys) == 1 else None)
                self._to_probe = SLOT_BLOCKS[0]
            raise
        finally:
            del self._being_read[id(entries)]
            if self._released:
                self._free_unread()
        for number in fetched if cached else ():
            self._cache(entries[number], known[number] or b"")
        return checksums

    async def delete(self, keys: Iterable[Key], witness: int) -> None:
        """Return once the keys are durably gone. No release is durable before `witness` is."""
        self._require_health()
        held = dict.fromkeys(key for key in keys if key in self._index.entries)
        if held or witness > self.witness:
            change = self._group.change
            change.released.update(held)
            change.witness = max(change.witness, witness)
            await self._commit()

    async def renew_index(self) -> None:
        """The log is read only at a start, so this is what mends damage to it in time."""
        self._require_health()
        self._group.renews_index = True
        await self._commit()

    async def rewrap(self, wrapped_key: bytes) -> None:
        """Return once neither superblock has the former wrapping of the device's key."""
        self._index.wrapped_key = wrapped_key
        await self.renew_index()

    async def seal(self, idle_s: float = 0) -> None:
        """Append an empty batch, so that later damage to the last one cannot pass for a crash."""
        since = self._unsealed_since
        if since is not None and trio.current_time() - since >= idle_s:
            await self._commit()

    async def retire(self) -> None:
        """Refuse all further work. Once this returns, nothing uses the disk, and it may close."""
        with contextlib.suppress(DeviceFailed):
            await self.seal()
        self.problem = self.problem or "it is no longer in its daemon's config"
        self.on_failure()
        while self._threads or self._being_read or self._storing or self._committing.locked():
            await trio.sleep(_RETIRING_POLL_S)

    async def probe(self) -> None:
        """Sample what was last written, since nobody else may read it for days."""
        block, self._to_probe = self._to_probe, None
        if block is None or self.problem or await self._can_read(block):
            return
        self.read_errors += 1
        self.read_health.note_failed_read(None)
        if not any([await self._can_read(slot) for slot in SLOT_BLOCKS]):
            self._give_up("it can no longer be read")

    async def _can_read(self, block: int) -> bool:
        return await self._run(self._reads, True, can_read, self._disk, block)

    async def _read_back(self, entries: Iterable[bytes]) -> None:
        """The blocks of a copy that fails stay allocated, so that no other lands on them."""
        for copy in map(records.unpack_entry, entries):
            if not await self._run(self._reads, False, copies.is_intact, self._disk, copy):
                self.read_errors += 1
                self.read_health.note_failed_read_back()
                self._to_probe = SLOT_BLOCKS[0]
                raise DeviceFailed(f"{self.name} does not read back what was written to it")

    def _holds(self, arrival: Arrival) -> bool:
        entry = self._index.entries.get(key := arrival.request.key)
        if entry and records.unpack_entry(entry)._replace(runs=()) != arrival.copy:
            raise AlreadyExists(f"key {key.hex()} on {self.name} holds other data")
        return bool(entry)

    async def _store(self, arrivals: Sequence[Arrival]) -> None:
        pieces, entries = [], {}
        for one in arrivals:
            copy = one.copy._replace(runs=self._allocator.allocate(one.needed_blocks))
            pieces += copies.pieces_to_write(copy, one.request.checksums, one.data)
            entries[one.request.key] = records.pack_entry(copy)
        suspect = self.read_health.is_suspect
        if sum(len(one.data) for one in arrivals) <= _GROUPED_BYTES and not suspect:
            self._group.pieces += pieces
        else:
            try:
                await self._run(self._writes, False, copies.write_pieces, self._disk, pieces)
            except OSError as error:
                self._fail(error)
            if suspect and not self.problem:
                await self._read_back(entries.values())
        self._group.change.stored.update(entries)
        await self._commit()
        self._to_probe = pieces[-1].block
        for one in arrivals:
            if one.copy.checksum_blocks:
                self._cache(entries[one.request.key], one.request.checksums)

    async def _commit(self) -> None:
        group = self._group
        with trio.CancelScope(shield=True):
            if group.has_leader:
                await group.finished.wait()
            else:
                group.has_leader = True
                if self._brief_work and self._brief_work.in_lull and not self._committing.locked():
                    self._committing.acquire_nowait()
                else:
                    await self._committing.acquire()
                try:
                    self._group = _Group()
                    await self._lead(group)
                finally:
                    self._committing.release()
        self._require_health()

    async def _lead(self, group: _Group) -> None:
        assert self._committing.locked()  # Recovery counts on one unflushed batch at most.
        try:
            if not self.problem:
                await self._blocking(self._is_brief(group), self._write_group, group)
                self._apply(group.change)
        except Exception as error:  # Whatever it was, the state of the log is now unknown.
            self._fail(error)
        finally:
            group.finished.set()

    def _is_brief(self, group: _Group) -> bool:
        change = group.change
        small = sum(len(piece.buffer) for piece in group.pieces) <= _BRIEF_BYTES
        all_grouped = len(group.pieces) >= len(change.stored)
        compacts = group.renews_index or self._index.nearly_full
        return small and all_grouped and not change.released and not compacts

    def _write_group(self, group: _Group) -> None:
        # No flush between data and records: recovery verifies the last batch's copies.
        copies.write_pieces(self._disk, group.pieces)
        (self._index.compact if group.renews_index else self._index.write)(group.change)

    def _apply(self, change: IndexChange) -> None:
        assert self._index.entries.keys().isdisjoint(change.stored)  # Its blocks would leak.
        for entry in self._index.apply(change):
            self._checksums.pop(entry, None)
            self._released.append(entry)
        if change.released:
            self._free_unread()
        self.new_keys.extend(change.stored)
        self.backup_keys.difference_update(change.released)
        self.backup_keys.update(key for key in change.stored if key.startswith(BACKUP_KEY_PREFIX))
        self._unsealed_since = trio.current_time() if change.stored or change.released else None

    def _free_unread(self) -> None:
        in_use = set[bytes]().union(*self._being_read.values())
        for entry in self._released:
            if entry not in in_use:
                self._allocator.free(records.unpack_entry(entry).runs)
        self._released = [entry for entry in self._released if entry in in_use]

    def _cache(self, entry: bytes, checksums: bytes) -> None:
        self._checksums[entry] = checksums
        if len(self._checksums) > self._cached_copies:
            self._checksums.popitem(last=False)

    async def _run(
        self,
        limit: trio.Semaphore,
        brief: bool,
        function: Callable[[*Arguments], T],
        *arguments: *Arguments,
    ) -> T:
        try:
            limit.acquire_nowait()
        except trio.WouldBlock:
            await limit.acquire()
        try:
            return await self._blocking(brief, function, *arguments)
        finally:
            limit.release()

    async def _blocking(
        self, brief: bool, function: Callable[[*Arguments], T], *arguments: *Arguments
    ) -> T:
        if brief and self._brief_work and not self._threads:
            return await self._brief_work.run(function, *arguments)
        self._threads += 1
        try:
            return await self._system.run_blocking(function, *arguments)
        finally:
            self._threads -= 1

    def _fail(self, error: Exception) -> None:
        """A second flush could report success for data that the first one lost, so never retry."""
        cause = error.strerror if isinstance(error, OSError) else repr(error)
        self.write_errors = 1
        self._give_up(f"a write or flush failed: {cause}")

    def _give_up(self, problem: str) -> None:
        if not self.problem:
            self.problem = problem
            log.error("%s has failed: %s", self.name, self.problem)
            self.on_failure()

    def _require_health(self) -> None:
        if self.problem:
            raise DeviceFailed(f"{self.name} has failed: {self.problem}")
