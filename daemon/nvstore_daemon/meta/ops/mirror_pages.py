"""The differences between two snapshots of a mirror's source, a page at a time.

`changed_keys` says where to look. Rows go as the newer snapshot has them. Data is compared by its
maps: an extent never changes, so bytes that both snapshots take from one place in one extent are
the same, and all others are sent. That holds whatever made the slices (a write, a restore, an
import) and whatever moves them meanwhile (compaction, a change of layout). At worst, bytes that
compaction has repointed in only one of the two are sent though they need not be.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from nvstore.base.errors import InvalidArgument, NotFound
from nvstore.base.units import KIB, MIB
from nvstore.extents.get import by_shard
from nvstore.protocol import grants
from nvstore.protocol.extents import Extent, ExtentId
from nvstore.protocol.limits import MAX_FILE_BYTES, WINDOW_BYTES
from nvstore.protocol.mirrors import (
    END,
    MAX_PAGE_ITEMS,
    Edit,
    GetPage,
    MirroredSlice,
    Page,
    PageKind,
    PassPosition,
    Rows,
)
from nvstore.protocol.slices import Slice
from nvstore_daemon.meta.db import changed_keys, differences, extents, mirrors, slices
from nvstore_daemon.meta.db.database import Row
from nvstore_daemon.meta.db.long_slices import LONGEST_BYTES
from nvstore_daemon.meta.db.transaction import Transaction
from nvstore_daemon.meta.ops import mirror_sources
from nvstore_daemon.meta.ops.granting import issuer

_STEP_SLICES = 256
_MOST_XATTRS = 64
_MOST_ROW_BYTES = 2 * MIB
_LOOK_BACK_ROWS = 66
"""No more rows of `changed_keys` start within the longest slice's reach of a byte."""
_LEAST_SHARED_BYTES = 64 * KIB

_Range = tuple[int, int, int]
"""An inode, and the start and the end of some of its bytes."""


def get_page(tx: Transaction, request: GetPage) -> Page:
    volume = mirror_sources.own_volume(tx)
    generations = {base.name: at for at, base in mirrors.bases(tx.db, volume.id).items()}
    for name in (request.base or request.target, request.target):
        if name not in generations:
            raise NotFound("a snapshot that the mirror's pass needs has been deleted")
    base, target = generations.get(request.base, 0), generations[request.target]
    if base >= target or not 0 <= request.start.kind <= PageKind.END:
        raise InvalidArgument("a pass leads from an older snapshot to a newer one")
    tx.enter(volume, target)
    return _Builder(tx, request, base, target).build()


class _Builder:
    def __init__(self, tx: Transaction, request: GetPage, base: int, target: int) -> None:
        self._tx, self._request, self._base, self._target = tx, request, base, target
        self._room = max(1, min(request.most_items, MAX_PAGE_ITEMS))
        self._room_bytes = max(1, request.most_bytes)
        self._rows: list[tuple[Any, ...]] = [() for _ in differences.TABLES]
        self._gone: list[PassPosition] = []
        self._edits: list[Edit] = []
        self._pieces: list[MirroredSlice] = []
        self._small_maps: dict[int, dict[int, list[Slice]]] = {}

    def build(self) -> Page:
        at = self._request.start
        while at.kind < PageKind.END:
            kind = at.kind
            at = self._add_data(at) if kind == PageKind.DATA else self._add_rows(at)
            if at.kind == kind or self._room <= 0:
                break
        rows = Rows(*self._rows, tuple(self._gone))  # type: ignore[call-arg]
        data = (tuple(self._edits), tuple(self._pieces), self._extents())
        return Page(self._request.start, at, rows, *data)

    def _add_rows(self, at: PassPosition) -> PassPosition:
        tx, (table, record) = self._tx, differences.TABLES[at.kind]
        size = len(table.key)
        limit = min(self._room, _MOST_XATTRS) if at.kind == PageKind.XATTRS else self._room
        if self._base:
            noted = changed_keys.after(tx, at.kind, (at.inode, at.name, 0), limit)
            keys = [row[:size] for row in noted if row[4] > self._base]
            rows = differences.rows_at(tx, table, keys)
            reached: Row = noted[-1][:size] if len(noted) == limit else ()
        else:
            rows, reached = differences.rows_after(tx, table, (at.inode, at.name), limit)
            keys = [row[:size] for row in rows]
        by_key, kept, size_bytes = {row[:size]: row for row in rows}, [], 0
        for key in keys:
            self._room -= 1
            if (row := by_key.get(key)) is None:
                self._gone.append(PassPosition(at.kind, *key))
                continue
            kept.append(record(*row))
            size_bytes += sum([len(field) for field in row if type(field) is bytes])
            if size_bytes > _MOST_ROW_BYTES:
                reached = key
                break
        self._rows[at.kind] = tuple(kept)
        return PassPosition(at.kind, *reached) if reached else PassPosition(at.kind + 1)

    def _add_data(self, at: PassPosition) -> PassPosition:
        tx = self._tx
        ranges, reached = self._noted_ranges(at) if self._base else self._all_ranges(at)
        inodes = list(dict.fromkeys(inode for inode, _, _ in ranges))
        for generation in filter(None, (self._base, self._target)):
            tx.enter(tx.volume, generation)
            self._small_maps[generation] = differences.small_maps(tx, inodes)
        moved = False
        for inode, start, end in ranges:
            is_small = all(inode in maps for maps in self._small_maps.values())
            while start < end:
                if self._is_full or (moved and not is_small and tx.is_spent):
                    return PassPosition(at.kind, inode, offset=start)
                start, moved = self._compare(inode, start, end), True
        return reached

    @property
    def _is_full(self) -> bool:
        return self._room <= 0 or self._room_bytes <= 0

    def _all_ranges(self, at: PassPosition) -> tuple[list[_Range], PassPosition]:
        inodes, stop = differences.inodes_with_data(self._tx, at.inode, self._room)
        ranges = [(inode, at.offset * (inode == at.inode), MAX_FILE_BYTES) for inode in inodes]
        return ranges, PassPosition(at.kind, stop) if stop else END

    def _noted_ranges(self, at: PassPosition) -> tuple[list[_Range], PassPosition]:
        """They come in order, and apart. Also return up to where they are all that changed."""
        limit, back = self._room + _LOOK_BACK_ROWS, at.offset - LONGEST_BYTES - WINDOW_BYTES
        noted = changed_keys.after(self._tx, at.kind, (at.inode, b"", back), limit + 1)
        ranges: list[_Range] = []
        done = (at.inode, at.offset)
        for inode, _, start, stop, generation in noted[:limit]:
            if generation > self._base and (inode, stop) > done:
                start, done = max(done, (inode, start))[1], (inode, stop)
                if ranges and (ranges[-1][0], ranges[-1][2]) == (inode, start):
                    start = ranges.pop()[1]
                ranges.append((inode, start, stop))
        if len(noted) <= limit:
            return ranges, END
        inode, offset = max(done, (noted[limit][0], noted[limit][2]))
        assert (inode, offset) > (at.inode, at.offset)
        return ranges, PassPosition(at.kind, inode, offset=offset)

    def _compare(self, inode: int, start: int, end: int) -> int:
        """Add the first differences in a range, and return how far that reaches."""
        new, end = self._slices(self._target, inode, start, end)
        if (PageKind.DATA, inode, b"", start) < self._request.unsure_until.order:
            old = [Slice(start, end - start, ExtentId(b""), 0)]  # It differs from everything.
        elif self._base:
            old, end = self._slices(self._base, inode, start, end)
        else:
            old = []
        for offset, length, found in _unequal(old, new, start, end):
            if self._is_full:
                return offset
            self._room -= 1
            if found is None:
                self._edits.append(Edit(inode, offset, length))
            elif length >= _LEAST_SHARED_BYTES and (edit := self._find_shared(inode, found)):
                self._edits.append(edit)
            else:
                self._pieces.append(
                    MirroredSlice(inode, offset, length, found.extent, found.extent_offset)
                )
                self._room_bytes -= length
        return end

    def _slices(self, generation: int, inode: int, start: int, end: int) -> tuple[list[Slice], int]:
        if (known := self._small_maps[generation].get(inode)) is not None:
            return known, end
        self._tx.enter(self._tx.volume, generation)
        found = slices.overlapping(self._tx, inode, start, end, _STEP_SLICES)
        return found, min(end, found[-1].end) if len(found) >= _STEP_SLICES else end

    def _find_shared(self, inode: int, piece: Slice) -> Edit | None:
        """Checkpoints share the tensors that did not change, and the mirror shares them too."""
        start = self._request.start
        finished_below = start.inode if start.kind == PageKind.DATA else 0
        place = (piece.extent, piece.extent_offset, piece.length)
        for born, died, source, offset in differences.sharers(self._tx, *place):
            in_base = born <= self._base < died
            if in_base or (born <= self._target < died and source < finished_below):
                return Edit(inode, piece.offset, piece.length, source, offset, in_base)
        return None

    def _extents(self) -> tuple[Extent, ...]:
        tx = self._tx
        found = extents.load(tx.db, dict.fromkeys(piece.extent for piece in self._pieces))
        if tx.token is None:
            return tuple(found.values())
        blocks: dict[ExtentId, int] = defaultdict(int)
        for piece in self._pieces:
            for _, start, count in by_shard(found[piece.extent], piece.extent_offset, piece.length):
                blocks[piece.extent] |= grants.range_bits(start, count)
        signing = issuer(tx, tx.token)
        return tuple(
            replace(one, grant=signing.for_extent(id, blocks[id], (c.device for c in one.copies)))
            for id, one in found.items()
        )


def _unequal(
    old: Sequence[Slice], new: Sequence[Slice], start: int, end: int
) -> Iterator[tuple[int, int, Slice | None]]:
    """Yield each longest stretch at which two maps differ, with the newer one's slice there."""
    inner = {edge for one in (*old, *new) for edge in (one.offset, one.end) if start < edge < end}
    edges = [start, *sorted(inner), end]
    stretches = zip(
        itertools.pairwise(edges), _places(old, edges), _places(new, edges), strict=True
    )
    for (same, place), group in itertools.groupby(
        stretches, lambda one: (one[1] == one[2], one[2])
    ):
        if not same:
            spans = [span for span, _, _ in group]
            offset, length = spans[0][0], spans[-1][1] - spans[0][0]
            yield offset, length, place and Slice(offset, length, place[0], offset + place[1])


def _places(found: Sequence[Slice], edges: Sequence[int]) -> Iterator[tuple[ExtentId, int] | None]:
    """For each stretch, the extent that has it and the shift from file to extent, or None."""
    remaining = iter(found)
    one = next(remaining, None)
    for edge in edges[:-1]:
        while one and one.end <= edge:
            one = next(remaining, None)
        yield (one.extent, one.extent_offset - one.offset) if one and one.offset <= edge else None
