"""The slices of files. They never overlap or cross a window, so every query is bounded."""

import bisect
import functools
import operator
from collections.abc import Iterable, Sequence
from typing import TypeVar

from nvstore.protocol.extents import ExtentId
from nvstore.protocol.limits import WINDOW_BYTES
from nvstore.protocol.slices import Slice, window_start
from nvstore_daemon.meta.db.database import marks
from nvstore_daemon.meta.db.transaction import VISIBLE, Transaction
from nvstore_daemon.meta.db.versioned import SLICES

T = TypeVar("T")

_RANGE = "inode = ? AND start >= ? AND start < ?"
_RANGES_AT_ONCE = 256

_Row = tuple[int, int, ExtentId, int]
"""A slice's fields. A commit of random writes handles thousands, and tuples are much quicker."""
_start_of = operator.itemgetter(0)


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


def replace(tx: Transaction, inode: int, added: Iterable[Slice]) -> int:
    """Like `punch` and `insert` for each in turn, in a few statements however many there are.

    Return how many bytes were overwritten.
    """
    new: list[_Row] = []
    for whole in added:
        inside = whole.offset % WINDOW_BYTES + whole.length <= WINDOW_BYTES
        for part in (whole,) if inside else whole.by_window():
            new.append((part.offset, part.length, part.extent, part.extent_offset))
    old = _overlapping_any(tx, inode, new)
    rows, trimmed = sorted(old), set[ExtentId]()
    overwritten_bytes = sum(_lay_over(rows, row, trimmed) for row in new)
    gone = sorted({row[0] for row in old} - {row[0] for row in rows})
    for first in range(0, len(gone), _RANGES_AT_ONCE):
        starts = _padded(gone[first : first + _RANGES_AT_ONCE])
        SLICES.delete(tx, f"inode = ? AND start IN ({marks(len(starts))})", inode, *starts)
    SLICES.put(tx, [(inode, *row) for row in rows])
    release(tx, trimmed)
    return overwritten_bytes


def _lay_over(rows: list[_Row], new: _Row, trimmed: set[ExtentId]) -> int:
    """Put a row among sorted ones, and return how many of their bytes it hides."""
    start, end = new[0], new[0] + new[1]
    low = high = bisect.bisect_left(rows, start, key=_start_of)
    if low and rows[low - 1][0] + rows[low - 1][1] > start:
        low -= 1
    while high < len(rows) and rows[high][0] < end:
        high += 1
    hidden_bytes, left = 0, [new]
    for offset, length, extent, extent_offset in rows[low:high]:
        hidden_bytes += min(offset + length, end) - max(offset, start)
        trimmed.add(extent)
        if offset < start:
            left.insert(0, (offset, start - offset, extent, extent_offset))
        if offset + length > end:
            left.append((end, offset + length - end, extent, extent_offset + end - offset))
    rows[low:high] = left
    return hidden_bytes


def _overlapping_any(tx: Transaction, inode: int, ranges: list[_Row]) -> set[_Row]:
    found: set[_Row] = set()
    ranges, scope = sorted(ranges, key=_start_of), (*tx.view, inode)
    for first in range(0, len(ranges), _RANGES_AT_ONCE):
        asked = _padded(ranges[first : first + _RANGES_AT_ONCE])
        bounds = [bound for row in asked for bound in (row[0], row[0] + row[1])]
        found.update(tx.db.all(_overlap_query(len(asked)), *bounds, *scope, *scope))
    return found


@functools.cache
def _overlap_query(count: int) -> str:
    first = (
        f"SELECT start FROM slices WHERE {VISIBLE} AND inode = ?"
        f" AND start >= low - low % {WINDOW_BYTES} AND start <= low ORDER BY start DESC LIMIT 1"
    )
    return (
        f"WITH asked (low, high) AS (VALUES {', '.join(['(?, ?)'] * count)})"
        " SELECT start, length, extent, extent_offset FROM asked CROSS JOIN slices"
        f" WHERE {VISIBLE} AND inode = ? AND start >= coalesce(({first}), low) AND start < high"
        " AND start + length > low"
    )


def _padded(items: list[T]) -> list[T]:
    """Repeat one item up to a power of two, so that few statements have to be prepared."""
    return items + items[-1:] * ((1 << (len(items) - 1).bit_length()) - len(items))


def release(tx: Transaction, extents: Iterable[ExtentId]) -> None:
    """Ask the collector to see whether anything still points at these."""
    rows: Sequence[tuple[ExtentId]] = [(extent,) for extent in extents]
    tx.db.run_many("INSERT INTO released VALUES (?) ON CONFLICT DO NOTHING", rows)
