"""Index records: a key, then an entry that says where its copy lies or that it was released.

Entries stay packed in memory, which keeps the index small and makes a snapshot of it a join.
"""

import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from nvstore.base.checksum import BLOCK_BYTES, CHECKSUM_BYTES, crc32c
from nvstore.protocol.extents import KEY_BYTES, ExtentId, Key
from nvstore.protocol.limits import EXTENT_BYTES

MAX_COPY_BLOCKS = EXTENT_BYTES // BLOCK_BYTES
MAX_INLINE_BLOCKS = 16
"""A copy up to this size has its checksums in its entry. A larger one has a block for them."""
MAX_TAG = 0xFFFF
"""The highest shard number, and the highest encoding."""

_COUNTS = struct.Struct("<HH")
_FIXED = struct.Struct("<HH16sHH")
_RUN = struct.Struct("<Q")

RELEASED = _COUNTS.pack(0, 0)
WORST_BYTES_PER_BLOCK = KEY_BYTES + _FIXED.size + _RUN.size + CHECKSUM_BYTES
"""What a device full of one-block copies needs. Any other use of a block needs less."""


class BlockRun(NamedTuple):
    first_block: int
    size_blocks: int


class StoredCopy(NamedTuple):
    extent: ExtentId
    shard: int
    encoding: int
    size_blocks: int
    summary: bytes
    """The result of `summarize` for its checksums."""
    runs: tuple[BlockRun, ...] = ()
    """Where its checksum block, if it has one, and then its data lie."""

    @property
    def checksum_blocks(self) -> int:
        return int(self.size_blocks > MAX_INLINE_BLOCKS)


def summarize(checksums: bytes) -> bytes:
    """Return a small copy's checksums as they are, and the checksum of a large copy's."""
    if len(checksums) <= MAX_INLINE_BLOCKS * CHECKSUM_BYTES:
        return checksums
    return crc32c(checksums).to_bytes(CHECKSUM_BYTES, "little")


def pack_entry(copy: StoredCopy) -> bytes:
    fixed = _FIXED.pack(copy.size_blocks, len(copy.runs), copy.extent, copy.shard, copy.encoding)
    runs = [_RUN.pack(first_block << 16 | size_blocks) for first_block, size_blocks in copy.runs]
    return b"".join((fixed, *runs, copy.summary))


def unpack_entry(entry: bytes) -> StoredCopy:
    size_blocks, run_count, extent, shard, encoding = _FIXED.unpack_from(entry)
    end = _FIXED.size + run_count * _RUN.size
    runs = [
        BlockRun(run >> 16, run & 0xFFFF) for (run,) in _RUN.iter_unpack(entry[_FIXED.size : end])
    ]
    return StoredCopy(extent, shard, encoding, size_blocks, entry[end:], tuple(runs))


def sorted_runs(entries: Iterable[bytes]) -> Iterator[tuple[int, int]]:
    """Yield the first block and the size of every run, in the order of the device."""
    packed = bytearray()
    for entry in entries:
        packed += entry[_FIXED.size : _FIXED.size + _COUNTS.unpack_from(entry)[1] * _RUN.size]
    for run in sorted(run for (run,) in _RUN.iter_unpack(packed)):
        yield run >> 16, run & 0xFFFF


def pack_records(records: Iterable[tuple[Key, bytes]]) -> bytes:
    return b"".join([part for record in records for part in record])


def unpack_records(raw: bytes) -> list[tuple[Key, bytes]]:
    """Raise ValueError unless `raw` is a whole number of records."""
    records, start = [], 0
    while start + KEY_BYTES + _COUNTS.size <= len(raw):
        middle = start + KEY_BYTES
        size_blocks, run_count = _COUNTS.unpack_from(raw, middle)
        if size_blocks:
            checksums = size_blocks if size_blocks <= MAX_INLINE_BLOCKS else 1
            end = middle + _FIXED.size + run_count * _RUN.size + checksums * CHECKSUM_BYTES
        else:
            end = middle + _COUNTS.size
        records.append((Key(raw[start:middle]), raw[middle:end]))
        start = end
    if start != len(raw):
        raise ValueError("a record is cut short")
    return records
