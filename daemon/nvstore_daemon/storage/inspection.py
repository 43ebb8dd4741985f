"""Checking a device's copies against what the metadata server expects, and listing them."""

import bisect
import contextlib
from collections.abc import Iterator, Sequence

import trio

from nvstore.base.buffers import aligned
from nvstore.base.checksum import BLOCK_BYTES, CHECKSUM_BYTES, block_checksums
from nvstore.base.errors import CopyMissing, Corrupt, InvalidArgument
from nvstore.protocol.extents import RANGE, DeviceId, Key, digest_of
from nvstore.protocol.upkeep import (
    BackupCopy,
    BackupKeys,
    Check,
    Checked,
    Damage,
    Expected,
    Held,
    Holdings,
    ListBackupKeys,
    ListCopies,
)
from nvstore.rpc.server import Call
from nvstore_daemon.storage.devices import LocalDevices
from nvstore_daemon.storage.format.records import MAX_COPY_BLOCKS
from nvstore_daemon.storage.store import Store

_PAGE_COPIES = 1024
_PACED_S = 15.0
"""Well within the time for which the metadata server waits."""


class Inspector:
    def __init__(self, devices: LocalDevices) -> None:
        self._devices = devices
        self._listings: dict[DeviceId, list[Key]] = {}

    async def check(self, call: Call, request: Check) -> Checked:
        store = self._devices.require(request.device)
        if request.renew_index:
            await store.renew_index()
        damage, present = [], []
        for copy in request.copies:
            found = store.describe(copy.key)
            identity = (copy.extent, copy.shard, copy.size_blocks)
            if found and (found.extent, found.shard, found.size_blocks) == identity:
                present.append(copy)
            else:
                damage.append(Damage(copy.key))
        if request.read and present:
            size_bytes, rate = MAX_COPY_BLOCKS * BLOCK_BYTES, request.bytes_per_s
            # A check that rests would keep clients from the server's buffers.
            buffer = aligned(size_bytes) if rate else await call.borrow(size_bytes)
            started = due_at = trio.current_time()
            for batch in _batches(present):
                if rate:
                    if due_at > started and max(due_at, trio.current_time()) > started + _PACED_S:
                        return Checked(tuple(damage), batch[0].key)
                    await trio.sleep_until(due_at)
                    due_at += sum(copy.cost_bytes for copy in batch) / rate
                damage += await _read(store, batch, buffer)
        return Checked(tuple(damage))

    async def list_copies(self, call: Call, request: ListCopies) -> Holdings:
        store = self._devices.require(request.device)
        if not request.after:
            store.needs_inventory = True
        if not request.after or store.id not in self._listings:
            self._listings[store.id] = sorted(store.keys)
        keys, held = self._listings[store.id], list[Held]()
        for index in range(bisect.bisect(keys, request.after), len(keys)):
            if found := store.describe(keys[index]):
                held.append(Held(keys[index], found.extent, found.shard))
            if len(held) == _PAGE_COPIES:
                break
        if not held:
            del self._listings[store.id]
        return Holdings(tuple(held))

    async def list_backup_keys(self, call: Call, request: ListBackupKeys) -> BackupKeys:
        store = self._devices.require(request.device)
        found = ((key, store.describe(key)) for key in sorted(store.backup_keys))
        return BackupKeys(tuple(BackupCopy(key, copy.size_blocks) for key, copy in found if copy))


def _batches(copies: Sequence[Expected]) -> Iterator[list[Expected]]:
    batch, room_blocks = list[Expected](), MAX_COPY_BLOCKS
    for copy in copies:
        if copy.size_blocks > room_blocks:
            yield batch
            batch, room_blocks = [], MAX_COPY_BLOCKS
        batch.append(copy)
        room_blocks -= copy.size_blocks
    yield batch


async def _read(store: Store, batch: list[Expected], buffer: memoryview) -> list[Damage]:
    sizes = [copy.size_blocks * BLOCK_BYTES for copy in batch]
    ranges = b"".join(RANGE.pack(number, 0, size) for number, size in enumerate(sizes))
    with contextlib.suppress(CopyMissing, Corrupt, InvalidArgument):
        keys, data = [copy.key for copy in batch], buffer[: sum(sizes)]
        stored, found = await store.get_many(keys, ranges, data, cached=False), []
        for copy, size in zip(batch, sizes, strict=True):
            cut = copy.size_blocks * CHECKSUM_BYTES
            found.append(_compare(copy, stored[:cut], data[:size]))
            stored, data = stored[cut:], data[size:]
        return list(filter(None, found))
    if len(batch) == 1:
        return [Damage(batch[0].key)]
    return [damage for copy in batch for damage in await _read(store, [copy], buffer)]


def _compare(copy: Expected, stored: bytes, data: memoryview) -> Damage | None:
    if digest_of(stored) != copy.digest:
        return Damage(copy.key)
    if (actual := block_checksums([data], copy.extent, copy.shard)) == stored:
        return None
    differing = (at // CHECKSUM_BYTES for at in range(len(stored)) if stored[at] != actual[at])
    return Damage(copy.key, tuple(dict.fromkeys(differing)))
