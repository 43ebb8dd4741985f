"""The slices of files. They never overlap or cross a window, so every query is bounded."""

from collections.abc import Iterable, Sequence

from nvstore.protocol.extents import ExtentId
from nvstore.protocol.slices import Slice, window_start
from nvstore_daemon.meta.db.transaction import Transaction
from nvstore_daemon.meta.db.versioned import SLICES

_RANGE = "inode = ? AND start >= ? AND start < ?"


def overlapping(
    tx: Transaction, inode: int, start: int, end: int, limit: int = 1 << 62
) -> list[Slice]:
    """Return, in order, the first slices that have a byte in the range."""
    before = SLICES.select(
        tx, f"{_RANGE} ORDER BY start DESC LIMIT 1", inode, window_start(start), start
    )
    inside = SLICES.select(tx, f"{_RANGE} ORDER BY start LIMIT ?", inode, start, end, limit)
    return [Slice(*row[1:]) for row in before + inside if row[1] + row[2] > start]


def insert(tx: Transaction, inode: int, added: Iterable[Slice]) -> None:
    rows = [
        (inode, part.offset, part.length, part.extent, part.extent_offset)
        for whole in added
        for part in whole.by_window()
    ]
    SLICES.put(tx, rows)


def punch(tx: Transaction, inode: int, start: int, end: int) -> int:
    """Make a hole of the range, and return how many bytes it held."""
    punched = 0
    while start < end and (found := overlapping(tx, inode, start, end, 4096)):
        SLICES.delete(tx, _RANGE, inode, found[0].offset, found[-1].end)
        release(tx, {old.extent for old in found})
        insert(tx, inode, [part for old in found for part in old.outside(start, end)])
        punched += sum(min(old.end, end) - max(old.offset, start) for old in found)
        start = found[-1].end
    return punched


def release(tx: Transaction, extents: Iterable[ExtentId]) -> None:
    """Ask the collector to see whether anything still points at these."""
    rows: Sequence[tuple[ExtentId]] = [(extent,) for extent in extents]
    tx.db.run_many("INSERT INTO released VALUES (?) ON CONFLICT DO NOTHING", rows)
