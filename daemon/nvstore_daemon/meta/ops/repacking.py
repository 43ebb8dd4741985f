"""What is worth compacting.

A piece always holds whole slices, of every volume and snapshot that uses its bytes. So no bytes
are ever stored twice, and a slice that is made meanwhile, from another, lies within a piece too.

A look may span several transactions, as `db.coverage` explains. It therefore drops a mark only if
that is as it found it: one that was renewed meanwhile asks for another look.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass

from nvstore.base.checksum import BLOCK_BYTES
from nvstore.base.units import KIB, MIB
from nvstore.protocol.extents import Extent, ExtentId
from nvstore.protocol.layout import Layout
from nvstore.protocol.limits import WINDOW_BYTES
from nvstore.protocol.slices import Slice
from nvstore.protocol.upkeep import MAX_REPACK_PIECES, Piece
from nvstore_daemon.meta.db import coverage, extents, fragments, long_slices, repacks, volumes
from nvstore_daemon.meta.db.coverage import Steps
from nvstore_daemon.meta.db.database import Database
from nvstore_daemon.meta.db.volumes import VOLUMES
from nvstore_daemon.meta.ops.moves import Pool

QUIET_NS = 3 * 10**9
"""What changed more recently than this may well be about to change again."""

_SPARSE_SHARE = 0.25
_SPARSE_SHARE_UNDER_WRITES = 0.5
"""While overwrites go on, waiting for this moves a third of the bytes for a fifth more space."""
_NEARLY_FULL = 0.85
"""Beyond this, clients are better served by free space than by a quiet drive."""
_FEWEST_BREAKS = 16
_BYTES_PER_BREAK = 32 * KIB
"""A window is rewritten when that removes a slice for each this many bytes that it moves."""
_LEFT_ALONE_BYTES = MIB
_BLOCKS_PER_WINDOW = WINDOW_BYTES // BLOCK_BYTES
_LOOK_MARKS = 128
_LOOK_PIECES = 4096

Window = tuple[int, int, int]
"""A volume, an inode and an offset."""


@dataclass(frozen=True, slots=True)
class RepackCandidate:
    volume: int
    layout: Layout
    pieces: list[Piece]
    sources: list[Extent]
    urgent: bool
    """It frees space or rows. Else it only waits to be coded."""

    @property
    def size_bytes(self) -> int:
        return sum(piece.length for piece in self.pieces)


def has_room(pool: Pool) -> bool:
    return all(d.used_bytes < _NEARLY_FULL * d.capacity_bytes for d in pool.writable)


def is_under_writes(db: Database, now_ns: int, volume: int) -> bool:
    return fragments.touched_between(db, volume, now_ns - QUIET_NS, now_ns + QUIET_NS)


def sparse_extents(
    db: Database, now_ns: int, pool: Pool, after: bytes, shunned: Container[ExtentId]
) -> Steps[tuple[list[RepackCandidate], bytes | None]]:
    """Look at the next marked extents, and drop the marks of those that need nothing."""
    marks = repacks.page(db, after, _LOOK_MARKS)
    due = {id: since_ns for id, since_ns in marks if abs(now_ns - since_ns) > QUIET_NS}
    found, pieces_left = [], _LOOK_PIECES
    under_writes = functools.cache(functools.partial(is_under_writes, db, now_ns))
    roomy = has_room(pool)
    for stored in sorted(extents.load_stored(db, due), key=lambda one: one.extent.id):
        yield
        extent = stored.extent
        if extent.id in shunned or not pool.is_reachable(extent):
            continue
        if long_slices.uses(db, extent.id):  # All of it, until that releases its run.
            repacks.unmark(db, extent.id, due[extent.id])
            continue
        volume = volumes.a_user_of(db, extent.id)
        if volume and volume.block and roomy and not stored.damaged and under_writes(volume.id):
            used_bytes = coverage.referred_bytes(db, extent.id)
            if used_bytes > (1 - _SPARSE_SHARE_UNDER_WRITES) * extent.size_bytes:
                continue
        runs = yield from coverage.used_runs(db, extent.id)
        pieces = [Piece(extent.id, start, end - start) for start, end in runs]
        dead_bytes = extent.size_bytes - sum(piece.length for piece in pieces)
        sparse = dead_bytes >= max(BLOCK_BYTES, _SPARSE_SHARE * extent.size_bytes)
        # Damage that no copy can make good may lie in the part that nothing uses.
        urgent = sparse or bool(dead_bytes and stored.damaged and pool.margin(stored) < 0)
        if not (volume and pieces and (urgent or volume.parity_shards > extent.parity_shards)):
            repacks.unmark(db, extent.id, due[extent.id])
            continue
        found.append(RepackCandidate(volume.id, volume.layout, pieces, [extent], urgent))
        if not urgent:
            repacks.clear_thinned(db, extent.id, due[extent.id])
        if (pieces_left := pieces_left - len(pieces)) <= 0:
            return found, extent.id
    return found, marks[-1][0] if len(marks) == _LOOK_MARKS else None


def fragmented_windows(
    db: Database, now_ns: int, pool: Pool, after: Window, shunned: Container[ExtentId]
) -> Steps[tuple[list[RepackCandidate], Window | None]]:
    """Look at the next marked windows. A mark stays until a look finds nothing to do."""
    marks = fragments.page(db, after, _LOOK_MARKS)
    pieces_left = _LOOK_PIECES
    for row in marks:
        yield
        window, (added, touched_ns) = row[:3], row[3:]
        quiet = abs(now_ns - touched_ns) > QUIET_NS
        if not quiet and added < MAX_REPACK_PIECES:
            continue
        small = _small_slices(db, window)
        if not quiet and len(small) <= _BLOCKS_PER_WINDOW:  # Overwrites that add no more rows.
            fragments.reset_count(db, window)
        elif candidate := (yield from _defragmenting(db, window[0], small, shunned)):
            if len(small) < MAX_REPACK_PIECES:
                fragments.reset_count(db, window)
            return [candidate] if all(map(pool.is_reachable, candidate.sources)) else [], window
        else:
            fragments.unmark(db, window, touched_ns)
        if (pieces_left := pieces_left - len(small)) <= 0:
            return [], window
    return [], marks[-1][:3] if len(marks) == _LOOK_MARKS else None


def _small_slices(db: Database, window: Window) -> list[Slice]:
    rows = fragments.small_slices(db, window, _LEFT_ALONE_BYTES, MAX_REPACK_PIECES)
    return [Slice(*row) for row in rows]


def _defragmenting(
    db: Database, volume_id: int, small: list[Slice], shunned: Container[ExtentId]
) -> Steps[RepackCandidate | None]:
    if not _is_worth_moving(small):
        return None
    movable = yield from _unstraddled(db, [one for one in small if one.extent not in shunned])
    pieces = list(
        dict.fromkeys(Piece(one.extent, one.extent_offset, one.length) for one in movable)
    )
    volume = VOLUMES.get(db, volume_id)
    # A file that repeats its own bytes would be no less fragmented afterwards.
    if volume is None or len(pieces) < len(movable) or not _is_worth_moving(movable):
        return None
    ids, sources = sorted({piece.extent for piece in pieces}), list[Extent]()
    for first in range(0, len(ids), _LOOK_MARKS):
        sources += extents.load(db, ids[first : first + _LOOK_MARKS]).values()
        yield
    if len(sources) < len(ids):  # The window has been overwritten since it was looked at.
        return None
    return RepackCandidate(volume_id, volume.layout, pieces, sources, urgent=True)


def _is_worth_moving(found: list[Slice]) -> bool:
    breaks = sum(a.end == b.offset and not a.joined(b) for a, b in itertools.pairwise(found))
    return breaks >= max(_FEWEST_BREAKS, sum(one.length for one in found) // _BYTES_PER_BREAK)


def _unstraddled(db: Database, found: list[Slice]) -> Steps[list[Slice]]:
    """Leave out those whose bytes a snapshot or a clone has as part of a longer slice."""
    edges: dict[ExtentId, set[int]] = defaultdict(set)
    for one in found:
        edges[one.extent] |= _edges(one)
    cutting = {}
    for extent, offsets in edges.items():
        if long_slices.uses(db, extent):
            cutting[extent] = offsets
        else:
            cutting[extent] = yield from coverage.cutting_slices(db, extent, offsets)
    return [one for one in found if cutting[one.extent].isdisjoint(_edges(one))]


def _edges(one: Slice) -> set[int]:
    return {one.extent_offset, one.extent_offset + one.length}
