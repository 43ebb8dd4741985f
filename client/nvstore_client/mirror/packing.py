"""Deciding which of a page's pieces share an extent at the mirror, and describing the result."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from nvstore.base.checksum import BLOCK_BYTES
from nvstore.extents.keys import Reservation
from nvstore.extents.runs import RunPlan, lanes_for
from nvstore.protocol.extents import Extent
from nvstore.protocol.layout import Layout
from nvstore.protocol.limits import EXTENT_BYTES
from nvstore.protocol.mirrors import FileRun, MirroredSlice, Page
from nvstore.protocol.runs import MAX_RUN_EXTENTS

_ALONE_BYTES = EXTENT_BYTES // 2


@dataclass(slots=True, eq=False)
class PackedExtent:
    """The pieces that become one extent, each with its offset there."""

    parts: list[tuple[MirroredSlice, int]] = field(default_factory=list)
    size_bytes: int = 0
    plan: RunPlan | None = None
    number: int = 0
    """In that run."""
    extent: Extent | None = None

    @property
    def is_large(self) -> bool:
        return self.parts[0][0].length >= _ALONE_BYTES

    def place_for(self, piece: MirroredSlice) -> int | None:
        """A grant shows whole blocks, so files share one only if they did at the source."""
        last = self.parts[-1][0]
        follows = (last.extent, last.extent_offset + last.length)
        tight = last.inode == piece.inode or follows == (piece.extent, piece.extent_offset)
        at = self.size_bytes + (0 if tight else -self.size_bytes % BLOCK_BYTES)
        fits = at + piece.length <= EXTENT_BYTES
        return at if fits and piece.length < _ALONE_BYTES and not self.is_large else None


def pack(pieces: Sequence[MirroredSlice], keys: Reservation, layout: Layout) -> list[PackedExtent]:
    loads: list[PackedExtent] = []
    for piece in pieces:
        if not loads or (at := loads[-1].place_for(piece)) is None:
            loads.append(PackedExtent())
            at = 0
        loads[-1].parts.append((piece, at))
        loads[-1].size_bytes = at + piece.length
    for row in _rows(loads):
        plan = RunPlan(keys.new_run(), layout, lanes_for(layout))
        for load in row:
            load.plan, load.number = plan, plan.next_number()
    return loads


def _rows(loads: list[PackedExtent]) -> Iterator[list[PackedExtent]]:
    """Yield the large ones that follow each other in a file, as runs have them."""
    rows: list[list[PackedExtent]] = []
    end = (0, 0)
    for load in (load for load in loads if load.is_large):
        piece = load.parts[0][0]
        if (piece.inode, piece.offset) != end or len(rows[-1]) == MAX_RUN_EXTENTS:
            rows.append([])
        rows[-1].append(load)
        end = (piece.inode, piece.offset + piece.length)
    return (row for row in rows if len(row) > 1)


def as_stored(page: Page, loads: Sequence[PackedExtent]) -> tuple[Page, tuple[FileRun, ...]]:
    """Return the page with the mirror's extents in place of the source's."""
    pieces, extents, runs = list[MirroredSlice](), list[Extent](), list[FileRun]()
    stored = [(load, load.extent) for load in loads if load.extent]
    assert len(stored) == len(loads)
    for plan, group in itertools.groupby(stored, lambda one: _plan_holding(*one)):
        own = list(group)
        if plan:
            first = own[0][0].parts[0][0]
            runs.append(FileRun(first.inode, plan.describe(first.offset, [e for _, e in own])))
            continue
        for load, extent in own:
            extents.append(extent)
            pieces += [
                MirroredSlice(p.inode, p.offset, p.length, extent.id, at) for p, at in load.parts
            ]
    return replace(page, pieces=tuple(pieces), extents=tuple(extents)), tuple(runs)


def _plan_holding(load: PackedExtent, extent: Extent) -> RunPlan | None:
    return load.plan if load.plan and load.plan.holds(extent) else None
