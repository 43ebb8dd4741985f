"""Moving a copy's blocks between memory and the runs that hold them. Disk calls block."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from nvstore.base.buffers import aligned
from nvstore.base.checksum import BLOCK_BYTES, CHECKSUM_BYTES, block_checksums
from nvstore.base.errors import Corrupt
from nvstore_daemon.storage.disk import Disk
from nvstore_daemon.storage.format.records import Run, StoredCopy, summarize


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


def read_blocks(
    disk: Disk, copy: StoredCopy, first_block: int, into: memoryview, checksums: bytes | None
) -> bytes:
    """Fill `into`, and return the checksums of the whole copy, reading them unless given."""
    pieces = _scatter(copy.runs, copy.checksum_blocks + first_block, into)
    if checksums is None:
        pieces.insert(0, Piece(copy.runs[0].first_block, aligned(BLOCK_BYTES)))
    try:
        for block, buffers in _merge_neighbours(pieces):
            disk.read(block, buffers)
    except OSError as error:
        raise Corrupt(f"cannot read a copy on {disk.name}: {error.strerror}") from None
    if checksums is None:
        checksums = bytes(pieces[0].buffer[: copy.size_blocks * CHECKSUM_BYTES])
        if summarize(checksums) != copy.summary:
            raise Corrupt(f"the checksums of a copy on {disk.name} are damaged")
    return checksums


def is_intact(disk: Disk, copy: StoredCopy) -> bool:
    data = aligned(copy.size_blocks * BLOCK_BYTES)
    try:
        checksums = read_blocks(disk, copy, 0, data, None if copy.checksum_blocks else copy.summary)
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
