"""Which copies a device holds, and the log that makes that durable. Disk calls block.

A batch is written only after the one before it was flushed. So only the last batch can be torn,
and a page of a later batch proves that a gap before it is damage.

Compaction writes a snapshot into the other log area and only then names it in the superblocks,
one at a time. Whichever of them a crash leaves intact names a complete log.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from nvstore.base.buffers import aligned
from nvstore.base.checksum import BLOCK_BYTES
from nvstore.base.system import System
from nvstore.protocol.extents import Key
from nvstore_daemon.storage.disk import EncryptedDisk, RawDisk
from nvstore_daemon.storage.format import pages, records
from nvstore_daemon.storage.format.superblock import (
    NONCE_BYTES,
    SLOT_BLOCKS,
    Superblock,
    Unusable,
    choose_superblock,
    pack_superblock,
)

_BUFFER_PAGES = 256
_SNAPSHOT_BATCH_RECORDS = 4096
_MIN_APPEND_PAGES = 4096


@dataclass(slots=True)
class IndexChange:
    """What one batch does, whole or not at all. Releases take effect before stores."""

    released: dict[Key, None] = field(default_factory=dict)
    stored: dict[Key, bytes] = field(default_factory=dict)
    witness: int = 0


def read_slots(disk: RawDisk) -> list[bytes]:
    """Return what lies where the superblocks belong, with zeros for what cannot be read."""
    slots = []
    for block in SLOT_BLOCKS:
        buffer = aligned(BLOCK_BYTES)
        with contextlib.suppress(OSError):
            disk.read(block, [buffer])
        slots.append(bytes(buffer))
    return slots


def read_superblock(disk: RawDisk, cluster_id: bytes) -> tuple[Superblock, int]:
    """Return the current superblock and the number of its slot, or raise Unusable."""
    superblock, slot = choose_superblock(read_slots(disk), cluster_id)
    if disk.size_blocks < superblock.size_blocks:
        raise Unusable("it is smaller than when it was formatted; restore or replace it").of(
            superblock.device
        )
    return superblock, slot


class Index:
    """One caller at a time may `write` and then `apply`. Others may read `entries` meanwhile."""

    def __init__(
        self, disk: RawDisk, system: System, superblock: Superblock, slot: int = 0
    ) -> None:
        self.superblock = superblock
        self.entries: dict[Key, bytes] = {}
        self.witness = 0
        self.wrapped_key = superblock.wrapped_key
        """What the next compaction puts in the superblocks."""
        self._disk = disk
        self._system = system
        self._slot_order = (1 - slot, slot)  # The only intact copy must be overwritten last.
        self._next_page = superblock.limit_pages  # Nothing is appended to a log that was found.
        self._buffer = aligned(_BUFFER_PAGES * BLOCK_BYTES)

    def load(self) -> list[Key]:
        """Replay the log. Return the keys whose data may not have been flushed.

        Raise ValueError if the log is damaged.
        """
        batch: list[tuple[Key, bytes]] = []
        payloads: list[bytes] = []
        batch_start = end = 0
        for page in self._read_pages():
            if page.batch > end:
                raise ValueError(f"page {end + len(payloads)} is unreadable, and later ones exist")
            if page.sequence != end + len(payloads):
                continue
            payloads.append(page.payload)
            if page.ends_batch:
                batch = records.unpack_records(b"".join(payloads))
                for key, entry in batch:
                    if entry == records.RELEASED:
                        self.entries.pop(key, None)
                    else:
                        self.entries[key] = entry
                self.witness = page.witness
                batch_start, end, payloads = end, page.sequence + 1, []
        if end < self.superblock.snapshot_pages:
            raise ValueError(f"page {end + len(payloads)} of its snapshot is unreadable")
        if batch_start < self.superblock.snapshot_pages:
            return []
        return [key for key, entry in batch if entry != records.RELEASED]

    @property
    def nearly_full(self) -> bool:
        """Even a small change may have to compact the log, which takes long."""
        return self._next_page + 2 > self.superblock.limit_pages

    def write(self, change: IndexChange) -> None:
        """Make `change` durable, and with it every write that has finished."""
        released = ((key, records.RELEASED) for key in change.released)
        packed = records.pack_records(itertools.chain(released, change.stored.items()))
        if self._next_page + pages.pages_for(len(packed)) > self.superblock.limit_pages:
            self.compact(change)
            return
        witness = max(self.witness, change.witness)
        self._next_page = self._write_batch(self.superblock, self._next_page, witness, packed)
        self._disk.flush()

    def apply(self, change: IndexChange) -> list[bytes]:
        """Follow a change that was written. Return the entries that it released."""
        released = [self.entries.pop(key) for key in change.released if key in self.entries]
        self.entries.update(change.stored)
        self.witness = max(self.witness, change.witness)
        return released

    def compact(self, change: IndexChange) -> None:
        """Start a new log with a snapshot of the index as `change` will leave it."""
        superblock = dataclasses.replace(
            self.superblock,
            generation=self.superblock.generation + 1,
            log_nonce=self._system.random_bytes(NONCE_BYTES),
            wrapped_key=self.wrapped_key,
        )
        # Else this would write plain text, or a log that nothing can ever read again.
        assert superblock.encrypted == isinstance(self._disk, EncryptedDisk)
        assert superblock.encrypted == bool(superblock.wrapped_key)
        kept = (record for record in self.entries.items() if record[0] not in change.released)
        witness, end = max(self.witness, change.witness), 0
        for packed in _snapshot_batches(itertools.chain(kept, change.stored.items())):
            end = self._write_batch(superblock, end, witness, packed)
        self._disk.flush()
        limit = min(superblock.area_blocks, end + max(end, _MIN_APPEND_PAGES))
        superblock = dataclasses.replace(superblock, snapshot_pages=end, limit_pages=limit)
        self.write_superblocks(superblock)
        self._next_page = end

    def write_superblocks(self, superblock: Superblock) -> None:
        for slot in self._slot_order:
            self._write(SLOT_BLOCKS[slot], pack_superblock(superblock))
            self._disk.flush()
        self.superblock = superblock

    def _write_batch(self, log: Superblock, sequence: int, witness: int, packed: bytes) -> int:
        end = sequence + pages.pages_for(len(packed))
        assert end <= log.area_blocks
        self._write(
            log.log_block + sequence, pages.pack_batch(log.stamp, sequence, witness, packed)
        )
        return end

    def _write(self, block: int, content: bytes) -> None:
        buffer = self._buffer if len(content) <= len(self._buffer) else aligned(len(content))
        buffer[: len(content)] = content
        self._disk.write(block, [buffer[: len(content)]])

    def _read_pages(self) -> Iterator[pages.LogPage]:
        stamp, limit = self.superblock.stamp, self.superblock.limit_pages
        for first in range(0, limit, _BUFFER_PAGES):
            count = min(_BUFFER_PAGES, limit - first)
            chunk = self._buffer[: count * BLOCK_BYTES]
            self._disk.read(self.superblock.log_block + first, [chunk])
            for index in range(count):
                raw = chunk[index * BLOCK_BYTES : (index + 1) * BLOCK_BYTES]
                if page := pages.unpack_page(raw, stamp, first + index):
                    yield page


def _snapshot_batches(live: Iterable[tuple[Key, bytes]]) -> Iterator[bytes]:
    """Yield at least one batch, since its pages carry the witness."""
    left = iter(live)
    yield records.pack_records(itertools.islice(left, _SNAPSHOT_BATCH_RECORDS))
    while packed := records.pack_records(itertools.islice(left, _SNAPSHOT_BATCH_RECORDS)):
        yield packed
