"""Moving a copy's blocks between memory and the runs that hold them. Disk calls block."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from nvstore.base.buffers import aligned
from nvstore.base.checksum import BLOCK_BYTES, CHECKSUM_BYTES, block_checksums
from nvstore.base.errors import Corrupt, InvalidArgument
from nvstore.protocol.extents import RANGE, Put
from nvstore_daemon.storage import _pieces
from nvstore_daemon.storage.disk import PIECE, RawDisk, read_at_once
from nvstore_daemon.storage.format.records import (
    BlockRun,
    StoredCopy,
    pack_entry,
    summarize,
    unpack_entry,
)


class DiskPiece(NamedTuple):
    """Memory, and the block of the device where it starts."""

    block: int
    buffer: memoryview


class Arrival(NamedTuple):
    """A copy that matches its checksums, and has no place on the device yet."""

    request: Put
    data: memoryview
    copy: StoredCopy

    @classmethod
    def checked(cls, request: Put, data: memoryview, disk_name: str) -> "Arrival":
        if block_checksums([data], request.extent, request.shard) != request.checksums:
            raise Corrupt(f"data for {disk_name} does not match its checksums")
        size_blocks, summary = len(data) // BLOCK_BYTES, summarize(request.checksums)
        copy = StoredCopy(request.extent, request.shard, request.encoding, size_blocks, summary)
        return cls(request, data, copy)

    @property
    def needed_blocks(self) -> int:
        return self.copy.size_blocks + self.copy.checksum_blocks


def pieces_to_write(copy: StoredCopy, checksums: bytes, data: memoryview) -> list[DiskPiece]:
    pieces = _scatter(copy.runs, copy.checksum_blocks, data)
    if copy.checksum_blocks:
        block = aligned(BLOCK_BYTES)
        block[: len(checksums)] = checksums
        pieces.insert(0, DiskPiece(copy.runs[0].first_block, block))
    return pieces


def write_pieces(disk: RawDisk, pieces: Iterable[DiskPiece]) -> None:
    for block, buffers in _merge_neighbours(pieces):
        disk.write(block, buffers)


def read_ranges(
    disk: RawDisk, entries: list[bytes], known: list[bytes | None], ranges: bytes, into: memoryview
) -> tuple[bytes, list[int]]:
    """Fill `into` with the blocks of the ranges, and return their stored checksums.

    `known` has each entry's checksum block, or None. Those that had to be read are put there, and
    their numbers returned too.
    """
    try:
        pieces, unknown = _pieces.place(entries, known, ranges)
    except ValueError as error:
        raise InvalidArgument(str(error)) from None
    spare = aligned(len(unknown) * BLOCK_BYTES) if unknown else into[:0]
    try:
        if not read_at_once(disk, pieces, into, spare):
            for block, buffers in _merge_neighbours(_unpacked(pieces, into, spare)):
                disk.read(block, buffers)
    except OSError as error:
        raise Corrupt(f"cannot read a copy on {disk.name}: {error.strerror}") from error
    for number in unknown:
        copy = unpack_entry(entries[number])
        known[number] = checksums = bytes(spare[: copy.size_blocks * CHECKSUM_BYTES])
        if summarize(checksums) != copy.summary:
            raise Corrupt(f"the checksums of a copy on {disk.name} are damaged")
        spare = spare[BLOCK_BYTES:]
    return _pieces.checksums(entries, known, ranges), unknown


def is_intact(disk: RawDisk, copy: StoredCopy) -> bool:
    data = aligned(copy.size_blocks * BLOCK_BYTES)
    try:
        checksums, _ = read_ranges(
            disk, [pack_entry(copy)], [None], RANGE.pack(0, 0, len(data)), data
        )
    except Corrupt:
        return False
    return block_checksums([data], copy.extent, copy.shard) == checksums


def _unpacked(pieces: bytes, first: memoryview, second: memoryview) -> Iterator[DiskPiece]:
    for block, memory_block, size_blocks in PIECE.iter_unpack(pieces):
        start = memory_block * BLOCK_BYTES
        buffer = first[start:] if start < len(first) else second[start - len(first) :]
        yield DiskPiece(block, buffer[: size_blocks * BLOCK_BYTES])


def _scatter(runs: Sequence[BlockRun], skipped_blocks: int, buffer: memoryview) -> list[DiskPiece]:
    pieces = []
    for first_block, size_blocks in runs:
        if skipped_blocks < size_blocks and buffer:
            size_bytes = (size_blocks - skipped_blocks) * BLOCK_BYTES
            pieces.append(DiskPiece(first_block + skipped_blocks, buffer[:size_bytes]))
            buffer = buffer[size_bytes:]
        skipped_blocks = max(0, skipped_blocks - size_blocks)
    return pieces


def _merge_neighbours(pieces: Iterable[DiskPiece]) -> Iterator[tuple[int, list[memoryview]]]:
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
