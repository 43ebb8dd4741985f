"""The writes to one file that will become one extent."""

from dataclasses import dataclass, field

import trio

from nvstore.base.buffers import Bytes
from nvstore.base.checksum import BLOCK_BYTES, blocks_for
from nvstore.base.tasks import Promise
from nvstore.base.units import KIB
from nvstore.extents.keys import Reservation
from nvstore.extents.runs import RunPlan
from nvstore.fs.merging import COPIES, Merging
from nvstore.protocol.extents import Extent
from nvstore.protocol.limits import EXTENT_BYTES, MAX_FILE_BYTES
from nvstore.protocol.slices import APPEND, Slice

GATHER_BYTES = 16 * KIB
"""Smaller writes are copied together: one vector each would cost more than the copy."""

_MAX_RANGES = 1024
_FEW_RANGES = 8


@dataclass(slots=True)
class _Range:
    offset: int
    length: int

    def blocks(self) -> range:
        return range(self.offset // BLOCK_BYTES, blocks_for(self.offset + self.length))


@dataclass(slots=True, eq=False)
class PlannedRun:
    plan: RunPlan
    keys: Reservation
    """Keeps the run's keys open until its last batch is committed."""
    end: int
    """Where in the file the next batch has to start, or APPEND."""


@dataclass(slots=True, eq=False)
class WriteBatch:
    opened_at: float
    buffers: list[Bytes] = field(default_factory=list)
    ranges: list[_Range] = field(default_factory=list)
    size_bytes: int = 0
    lent_bytes: int = 0
    """Of `size_bytes`, what is the caller's memory and so takes none of the client's."""
    released_bytes: int = 0
    """What has gone back to the budget before the commit."""
    low: int = MAX_FILE_BYTES
    high: int = 0
    """With `low`, bounds the bytes of the file that it can change."""
    keys: Reservation | None = None
    extent: Extent | None = None
    stored_at: float = 0.0
    planned: PlannedRun | None = None
    number: int = 0
    """In that run."""
    run: PlannedRun | None = None
    """The same, once it is stored as planned. Else it is committed as an extent of its own."""
    awaited: bool = False
    """Someone waits for its commit."""
    merging: Merging | None = None
    """If it holds the pages of a mapping, which are committed on their own."""
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)
    committed: Promise[None] = field(default_factory=Promise)
    _blocks: set[int] = field(default_factory=set)
    """Those of the first `_indexed` ranges. Filled when a reader asks, so writing costs no more."""
    _indexed: int = 0

    @property
    def room_bytes(self) -> int:
        return EXTENT_BYTES - self.size_bytes if len(self.ranges) < _MAX_RANGES else 0

    @property
    def charged_bytes(self) -> int:
        """What it has taken from the budget."""
        return self.size_bytes * (COPIES if self.merging else 1)

    def touches(self, start: int, end: int) -> bool:
        """May err towards yes, within a block."""
        if self.low >= end or self.high <= start:
            return False
        if self.low == APPEND:
            return True
        ranges, asked = self.ranges, range(start // BLOCK_BYTES, blocks_for(end))
        if len(ranges) > max(_FEW_RANGES, len(asked)):
            for one in ranges[self._indexed : -1]:  # The last can still grow.
                self._blocks.update(one.blocks())
            self._indexed, ranges = len(ranges) - 1, ranges[-1:]
            if not self._blocks.isdisjoint(asked):
                return True
        return any(one.offset < end and one.offset + one.length > start for one in ranges)

    def add(self, offset: int, data: Bytes) -> None:
        length = len(data)
        if length >= GATHER_BYTES:
            self.buffers.append(memoryview(data))
        elif self.buffers and isinstance(self.buffers[-1], bytearray):
            self.buffers[-1] += data
        else:
            self.buffers.append(bytearray(data))
        last = self.ranges[-1] if self.ranges else None
        if last and offset == (APPEND if last.offset == APPEND else last.offset + last.length):
            last.length += length
        else:
            self.ranges.append(_Range(offset, length))
        self.size_bytes += length
        self.low = min(self.low, offset)
        self.high = MAX_FILE_BYTES if offset == APPEND else max(self.high, offset + length)

    def slices(self) -> list[Slice]:
        assert self.extent is not None
        found, extent_offset = [], 0
        for one in self.ranges:
            found.append(Slice(one.offset, one.length, self.extent.id, extent_offset))
            extent_offset += one.length
        return found
