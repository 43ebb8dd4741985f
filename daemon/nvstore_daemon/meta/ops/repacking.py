"""What is worth compacting, and pointing slices at the extent that compaction has made.

A piece always holds whole slices, of every volume and snapshot that uses its bytes. So no bytes
are ever stored twice, and a slice that is made meanwhile, from another, lies within a piece too.
"""

import bisect
import functools
import itertools
from collections.abc import Container, Sequence
from dataclasses import dataclass

from nvstore.base.checksum import BLOCK_BYTES
from nvstore.base.errors import Misplaced
from nvstore.base.units import KIB, MIB
from nvstore.protocol.extents import Extent, ExtentId
from nvstore.protocol.layout import Layout
from nvstore.protocol.limits import WINDOW_BYTES
from nvstore.protocol.slices import Slice, window_start
from nvstore.protocol.upkeep import MAX_REPACK_PIECES, Piece
from nvstore_daemon.meta.db import extents, fragments, slices
from nvstore_daemon.meta.db.database import value
from nvstore_daemon.meta.db.schema import LIVE
from nvstore_daemon.meta.db.transaction import Transaction
from nvstore_daemon.meta.db.volumes import VOLUMES
from nvstore_daemon.meta.ops import admission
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
_STEP_MARKS = 128
_STEP_ROWS = 4096

Window = tuple[int, int, int]
"""A volume, an inode and an offset."""


@dataclass(frozen=True, slots=True)
class Candidate:
    volume: int
    layout: Layout
    pieces: list[Piece]
    sources: list[Extent]
    urgent: bool
    """It frees space or rows. Else it only waits to be coded."""


def has_room(pool: Pool) -> bool:
    return all(d.used_bytes < _NEARLY_FULL * d.capacity_bytes for d in pool.writable)


def is_under_writes(tx: Transaction, volume: int) -> bool:
    return fragments.touched_since(tx, volume, tx.now_ns - QUIET_NS)


def sparse_extents(
    tx: Transaction, pool: Pool, after: bytes, shunned: Container[ExtentId]
) -> tuple[list[Candidate], bytes | None]:
    """Look at the next marked extents, and drop the marks of those that need nothing."""
    query = "SELECT extent, since_ns FROM repacks WHERE extent > ? ORDER BY extent LIMIT ?"
    marks = tx.db.all(query, after, _STEP_MARKS)
    due = [id for id, since_ns in marks if abs(tx.now_ns - since_ns) > QUIET_NS]
    found, rows_left = [], _STEP_ROWS
    under_writes = functools.cache(functools.partial(is_under_writes, tx))
    roomy = has_room(pool)
    for stored in sorted(extents.load_stored(tx.db, due), key=lambda one: one.extent.id):
        extent = stored.extent
        if extent.id in shunned or not pool.is_reachable(extent):
            continue
        owner = "id = (SELECT volume FROM slices WHERE extent = ? LIMIT 1)"
        volume = VOLUMES.find(tx.db, owner, extent.id)
        if volume and volume.block and roomy and not stored.damaged and under_writes(volume.id):
            used = "SELECT sum(length) FROM slices WHERE extent = ?"
            if value(tx.db, used, extent.id) > (1 - _SPARSE_SHARE_UNDER_WRITES) * extent.size_bytes:
                continue
        pieces, rows = _used_pieces(tx, extent.id)
        dead_bytes = extent.size_bytes - sum(piece.length for piece in pieces)
        sparse = dead_bytes >= max(BLOCK_BYTES, _SPARSE_SHARE * extent.size_bytes)
        # Damage that no copy can make good may lie in the part that nothing uses.
        urgent = sparse or bool(dead_bytes and stored.damaged and pool.margin(stored) < 0)
        if volume is None or not (urgent or volume.parity_shards > extent.parity_shards):
            tx.db.run("DELETE FROM repacks WHERE extent = ?", extent.id)
        else:
            found.append(Candidate(volume.id, volume.layout, pieces, [extent], urgent))
            if not urgent:
                unmark = "UPDATE repacks SET thinned = 0 WHERE extent = ? AND thinned = 1"
                tx.db.run(unmark, extent.id)
        if (rows_left := rows_left - rows) <= 0:
            return found, extent.id
    return found, marks[-1][0] if len(marks) == _STEP_MARKS else None


def fragmented_windows(
    tx: Transaction, pool: Pool, after: Window, shunned: Container[ExtentId]
) -> tuple[list[Candidate], Window | None]:
    """Look at the next marked windows. A mark stays until a look finds nothing to do."""
    marks = tx.db.all(
        "SELECT volume, inode, start, added, touched_ns FROM fragments"
        " WHERE (volume, inode, start) > (?, ?, ?) ORDER BY volume, inode, start LIMIT ?",
        *after,
        _STEP_MARKS,
    )
    rows_left, mark = _STEP_ROWS, "volume = ? AND inode = ? AND start = ?"
    for row in marks:
        window, (added, touched_ns) = row[:3], row[3:]
        quiet = abs(tx.now_ns - touched_ns) > QUIET_NS
        if not quiet and added < MAX_REPACK_PIECES:
            continue
        small = _small_slices(tx, window)
        if not quiet and len(small) <= _BLOCKS_PER_WINDOW:  # Overwrites that add no more rows.
            tx.db.run(f"UPDATE fragments SET added = 0 WHERE {mark}", *window)
            if (rows_left := rows_left - len(small)) <= 0:
                return [], window
            continue
        if candidate := _defragmenting(tx, window[0], small, shunned):
            if len(small) < MAX_REPACK_PIECES:
                tx.db.run(f"UPDATE fragments SET added = 0 WHERE {mark}", *window)
            return [candidate] if all(map(pool.is_reachable, candidate.sources)) else [], window
        tx.db.run(f"DELETE FROM fragments WHERE {mark}", *window)
        if (rows_left := rows_left - len(small)) <= 0:
            return [], window
    return [], marks[-1][:3] if len(marks) == _STEP_MARKS else None


def repoint(
    tx: Transaction, pieces: Sequence[Piece], new: Extent, layout: Layout, nodes: int
) -> None:
    """Files keep their versions and times, and every snapshot sees the bytes that it saw."""
    if len(new.copies) < min(nodes, layout.width if new.parity_shards else layout.copies):
        raise Misplaced("the new extent has fewer copies than the old ones")
    admission.record(tx, [new], layout)
    starts = itertools.accumulate((piece.length for piece in pieces), initial=0)
    tx.db.run_many(
        "UPDATE slices SET extent = ?, extent_offset = extent_offset + ? WHERE extent = ?"
        " AND extent_offset >= ? AND extent_offset < ? AND extent_offset + length <= ?",
        [
            (new.id, start - p.offset, p.extent, p.offset, p.offset + p.length, p.offset + p.length)
            for p, start in zip(pieces, starts, strict=False)
        ],
    )
    slices.release(tx, {new.id, *(piece.extent for piece in pieces)})
    _join_neighbours(tx, new.id)


def _used_pieces(tx: Transaction, extent: ExtentId) -> tuple[list[Piece], int]:
    query = "SELECT DISTINCT extent_offset, length FROM slices WHERE extent = ? ORDER BY 1, 2"
    rows = tx.db.all(query, extent)
    runs: list[list[int]] = []
    for offset, length in rows:
        if runs and offset <= runs[-1][1]:
            runs[-1][1] = max(runs[-1][1], offset + length)
        else:
            runs.append([offset, offset + length])
    return [Piece(extent, start, end - start) for start, end in runs], len(rows)


def _small_slices(tx: Transaction, window: Window) -> list[Slice]:
    rows = tx.db.all(
        "SELECT start, length, extent, extent_offset FROM slices WHERE volume = ? AND inode = ?"
        f" AND start >= ? AND start < ? AND died = {LIVE} AND length < ? ORDER BY start LIMIT ?",
        *window,
        window[2] + WINDOW_BYTES,
        _LEFT_ALONE_BYTES,
        MAX_REPACK_PIECES,
    )
    return [Slice(*row) for row in rows]


def _defragmenting(
    tx: Transaction, volume_id: int, small: list[Slice], shunned: Container[ExtentId]
) -> Candidate | None:
    if not _is_worth_moving(small):
        return None
    movable = [one for one in small if one.extent not in shunned and not _is_straddled(tx, one)]
    pieces = list(
        dict.fromkeys(Piece(one.extent, one.extent_offset, one.length) for one in movable)
    )
    volume = VOLUMES.find(tx.db, "id = ?", volume_id)
    # A file that repeats its own bytes would be no less fragmented afterwards.
    if volume is None or len(pieces) < len(movable) or not _is_worth_moving(movable):
        return None
    sources = extents.load(tx.db, {piece.extent for piece in pieces})
    return Candidate(volume_id, volume.layout, pieces, list(sources.values()), urgent=True)


def _is_worth_moving(found: list[Slice]) -> bool:
    breaks = sum(a.end == b.offset and not a.joined(b) for a, b in itertools.pairwise(found))
    return breaks >= max(_FEWEST_BREAKS, sum(one.length for one in found) // _BYTES_PER_BREAK)


def _is_straddled(tx: Transaction, one: Slice) -> bool:
    """Whether a snapshot or a clone has these bytes as part of a longer slice."""
    start, end = one.extent_offset, one.extent_offset + one.length
    query = (
        "SELECT 1 FROM slices WHERE extent = ? AND extent_offset < ? AND extent_offset + length > ?"
        " AND (extent_offset < ? OR extent_offset + length > ?) LIMIT 1"
    )
    return bool(value(tx.db, query, one.extent, end, start, start, end))


def _join_neighbours(tx: Transaction, extent: ExtentId) -> None:
    rows = tx.db.all(
        "SELECT volume, inode, died, start, length, extent_offset, born FROM slices"
        " WHERE extent = ?",
        extent,
    )
    for volume, own in itertools.groupby(sorted(rows), lambda row: row[0]):
        # A job that has passed one of two rows would miss the other.
        if value(tx.db, "SELECT 1 FROM jobs WHERE ? IN (volume, source)", volume):
            continue
        query = "SELECT generation FROM snapshots WHERE volume = ? ORDER BY generation"
        snapshots = [generation for (generation,) in tx.db.all(query, volume)]
        absorbed, lengths, last, expected = [], {}, (0, 0, 0, 0), None
        for _, inode, died, start, length, offset, born in own:
            kind = (inode, died, window_start(start), bisect.bisect_left(snapshots, born))
            if (kind, start, offset) == expected:
                absorbed.append((volume, inode, start, died))
                lengths[last] = start + length - last[2]
            else:
                last = (volume, inode, start, died)
            expected = (kind, start + length, offset + length)
        row = "volume = ? AND inode = ? AND start = ? AND died = ?"
        tx.db.run_many(f"DELETE FROM slices WHERE {row}", absorbed)
        grown = [(length, *key) for key, length in lengths.items()]
        tx.db.run_many(f"UPDATE slices SET length = ? WHERE {row}", grown)
