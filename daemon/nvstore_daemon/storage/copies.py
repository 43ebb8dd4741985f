"""Moving a copy's blocks between memory and the runs that hold them. Disk calls block."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from nvstore.base.buffers import aligned
from nvstore.base.checksum import BLOCK_BYTES, CHECKSUM_BYTES, block_checksums
from nvstore.base.errors import Corrupt
from nvstore_daemon.storage.disk import Disk, read_at_once
from nvstore_daemon.storage.format.records import Run, StoredCopy, summarize

_block_of = operator.itemgetter(0)


class Piece(NamedTuple):
    """Memory, and the block of the device where it starts."""

    block: int
    buffer: memoryview


def pieces_to_write(copy: StoredCopy, checksums: bytes, data: memoryview) -> list[Piece]:
    pieces = _scatter(copy.runs, copy.checksum_blocks, data)
    if copy.checksum_blocks:
        block = aligned(BLOCK_BYTES)
        block[: len(checksums)] = checksums
        pieces.insert(0, Piece(copy.runs[0].first_block, block))
    return pieces


def write_pieces(disk: Disk, pieces: Iterable[Piece]) -> None:
    for block, buffers in _merge_neighbours(pieces):
        disk.write(block, buffers)


class Read(NamedTuple):
    copy: StoredCopy
    first_block: int
    into: memoryview
    checksums: bytes | None
    """Of the whole copy. None if they have to be read too."""


def read_blocks(disk: Disk, reads: Sequence[Read]) -> list[bytes]:
    """Fill each buffer, and return the checksums of each whole copy."""
    pieces, stored = [], []
    for copy, first_block, into, checksums in reads:
        pieces += _scatter(copy.runs, copy.checksum_blocks + first_block, into)
        stored.append(aligned(BLOCK_BYTES) if checksums is None else memoryview(checksums))
        if checksums is None:
            pieces.append(Piece(copy.runs[0].first_block, stored[-1]))
    pieces.sort(key=_block_of)
    runs = list(_merge_neighbours(pieces))
    try:
        if len(runs) == 1 or not read_at_once(disk, pieces):
            for block, buffers in runs:
                disk.read(block, buffers)
    except OSError as error:
        raise Corrupt(f"cannot read a copy on {disk.name}: {error.strerror}") from None
    found = []
    for read, block_of_checksums in zip(reads, stored, strict=True):
        found.append(bytes(block_of_checksums[: read.copy.size_blocks * CHECKSUM_BYTES]))
        if read.checksums is None and summarize(found[-1]) != read.copy.summary:
            raise Corrupt(f"the checksums of a copy on {disk.name} are damaged")
    return found


def is_intact(disk: Disk, copy: StoredCopy) -> bool:
    data = aligned(copy.size_blocks * BLOCK_BYTES)
    try:
        known = None if copy.checksum_blocks else copy.summary
        (checksums,) = read_blocks(disk, [Read(copy, 0, data, known)])
    except Corrupt:
        return False
    return block_checksums([data], copy.extent, copy.shard) == checksums


def _scatter(runs: Sequence[Run], skipped_blocks: int, buffer: memoryview) -> list[Piece]:
    pieces = []
    for first_block, size_blocks in runs:
        if skipped_blocks < size_blocks and buffer:
            size_bytes = (size_blocks - skipped_blocks) * BLOCK_BYTES
            pieces.append(Piece(first_block + skipped_blocks, buffer[:size_bytes]))
            buffer = buffer[size_bytes:]
        skipped_blocks = max(0, skipped_blocks - size_blocks)
    return pieces


def _merge_neighbours(pieces: Iterable[Piece]) -> Iterator[tuple[int, list[memoryview]]]:
    start = end = 0
    buffers: list[memoryview] = []
    for block, buffer in pieces:
        if block != end:
            if buffers:
                yield start, buffers
            start, buffers = block, []
        buffers.append(buffer)
        end = block + len(buffer) // BLOCK_BYTES
    if buffers:
        yield start, buffers
