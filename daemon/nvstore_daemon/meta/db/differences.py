"""The queries by which a mirror's source compares snapshots, and by which a mirror is changed."""

import functools
import itertools
from collections.abc import Sequence

from nvstore.protocol.extents import ExtentId
from nvstore.protocol.files import Attr, Entry
from nvstore.protocol.mirrors import CheckpointRow, Orphan, Truncation, Xattr
from nvstore.protocol.runs import RUN_ID_BYTES
from nvstore.protocol.slices import Slice
from nvstore_daemon.meta.db import versioned
from nvstore_daemon.meta.db.database import Row, all_in, marks
from nvstore_daemon.meta.db.long_slices import LongSlice
from nvstore_daemon.meta.db.runs import may_be_member
from nvstore_daemon.meta.db.transaction import VISIBLE, Transaction
from nvstore_daemon.meta.db.versioned import LONG_SLICES, VersionedTable

TABLES: tuple[tuple[VersionedTable, type], ...] = (
    (versioned.INODES, Attr),
    (versioned.ENTRIES, Entry),
    (versioned.XATTRS, Xattr),
    (versioned.CHECKPOINTS, CheckpointRow),
    (versioned.ORPHANS, Orphan),
    (versioned.TRUNCATIONS, Truncation),
)
"""By `PageKind`, each with the record that has its columns."""

_FEW_SLICES = 4
_AT_ONCE = 256
_SHARERS = 64
"""Of the rows that point at an extent, no more are looked at."""


def rows_after(
    tx: Transaction, table: VersionedTable, key: Row, limit: int
) -> tuple[list[Row], Row]:
    """Return the next visible rows, and the key up to which that is all of them, or () at the end.

    The limit counts the keys of every snapshot, so a long stretch of others is no long query.
    """
    columns, size = ", ".join(table.key), len(table.key)
    beyond = f"({columns}) > ({marks(size)})"
    last = tx.db.all(
        f"SELECT {columns} FROM {table.name} WHERE volume = ? AND {beyond}"
        f" ORDER BY {columns} LIMIT 1 OFFSET ?",
        *(tx.volume.id, *key[:size], limit - 1),
    )
    reached = last[0] if last else ()
    within = f" AND ({columns}) <= ({marks(size)})" if last else ""
    return table.select(tx, f"{beyond}{within} ORDER BY {columns}", *key[:size], *reached), reached


def rows_at(tx: Transaction, table: VersionedTable, keys: Sequence[Row]) -> list[Row]:
    """Return those that are visible, in any order."""
    query = f"SELECT {table.columns} FROM {table.name} WHERE {VISIBLE} AND "
    if len(table.key) == 1:
        return all_in(tx.db, f"{query}inode IN", [key[0] for key in keys], *tx.view)
    found = []
    for first, own in itertools.groupby(keys, lambda key: key[0]):
        names = [key[1] for key in own]
        found += all_in(tx.db, f"{query}{table.key[0]} = ? AND name IN", names, *tx.view, first)
    return found


def remove(tx: Transaction, table: VersionedTable, keys: Sequence[Row]) -> None:
    for key in keys:
        table.delete(tx, table.by_key, *key[: len(table.key)])


def inodes_with_data(tx: Transaction, first: int, limit: int) -> tuple[list[int], int]:
    """Return the next that have slices in any snapshot, and where to go on, or 0 at the end."""
    found, stops = set[int](), []
    for table in ("slices", "long_slices"):
        query = f"SELECT inode FROM {table} WHERE volume = ? AND inode >= ? ORDER BY inode LIMIT ?"
        rows = tx.db.all(query, tx.volume.id, first, limit)
        found.update(inode for (inode,) in rows)
        stops += [rows[-1][0] + 1] if len(rows) == limit else []
    stop = min(stops, default=0)
    return sorted(inode for inode in found if not stop or inode < stop), stop


def with_slices(tx: Transaction, inodes: Sequence[int], more_than: int = 0) -> set[int]:
    """Return those that have a long slice, or more than so many others."""
    found = set[int]()
    for start in range(0, len(inodes), _AT_ONCE):
        asked = list(inodes[start : start + _AT_ONCE])
        asked += asked[:1] * ((1 << (len(asked) - 1).bit_length()) - len(asked))
        rows = tx.db.all(_with_slices_query(len(asked)), *asked, *tx.view, more_than, *tx.view)
        found.update(inode for (inode,) in rows)
    return found


@functools.cache
def _with_slices_query(count: int) -> str:
    own = f"WHERE {VISIBLE} AND inode = wanted LIMIT 1"
    return (
        f"WITH asked (wanted) AS (VALUES {', '.join(['(?)'] * count)}) SELECT wanted FROM asked"
        f" WHERE coalesce((SELECT 1 FROM slices {own} OFFSET ?), (SELECT 1 FROM long_slices {own}))"
        " = 1"
    )


def small_maps(tx: Transaction, inodes: Sequence[int]) -> dict[int, list[Slice]]:
    """Return all the slices, in order, of those that have none or a few."""
    large = with_slices(tx, inodes, _FEW_SLICES)
    maps: dict[int, list[Slice]] = {inode: [] for inode in inodes if inode not in large}
    query = f"SELECT {versioned.SLICES.columns} FROM slices WHERE {VISIBLE} AND inode IN"
    for row in sorted(all_in(tx.db, query, list(maps), *tx.view)):
        maps[row[0]].append(Slice(*row[1:]))
    return maps


def sharers(
    tx: Transaction, extent: ExtentId, offset: int, length: int
) -> list[tuple[int, int, int, int]]:
    """Return some places in the volume with these very bytes: born, died, inode and offset."""
    rows = tx.db.all(
        "SELECT volume, born, died, inode, start, extent_offset, length FROM slices"
        f" WHERE extent = ? AND extent_offset <= ? ORDER BY extent_offset DESC LIMIT {_SHARERS}",
        *(extent, offset),
    )
    found = [
        (born, died, inode, start + offset - at)
        for volume, born, died, inode, start, at, own in rows
        if volume == tx.volume.id and at + own >= offset + length
    ]
    if may_be_member(extent):
        for volume, born, died, inode, *fields in tx.db.all(
            f"SELECT volume, born, died, {LONG_SLICES.columns} FROM long_slices"
            f" WHERE run = ? AND first_extent <= ? ORDER BY first_extent DESC LIMIT {_SHARERS}",
            *(extent[:RUN_ID_BYTES], extent[-1]),
        ):
            if volume == tx.volume.id and extent[-1] < (long := LongSlice(*fields)).stop:
                found.append((born, died, inode, long.edges()[extent[-1] - long.first] + offset))
    return found
