"""Many entries at once, each with its file's size and first slice: all that most readers need."""

import functools
from collections.abc import Sequence

from nvstore.protocol.extents import ExtentId
from nvstore_daemon.meta.db.transaction import Transaction

Head = tuple[int, int, int, int | None, ExtentId, int]
"""Inode, mode and size, then the length, extent and extent offset of a slice at 0, or Nones."""

_STEP = 64
"""Lists are filled up to a multiple of this, so that few statements have to be prepared."""


def _visible(table: str) -> str:
    return f"{table}.volume = ? AND {table}.born <= ? AND {table}.died > ?"


_COLUMNS = "i.inode, mode, size, length, extent, extent_offset"
_FROM_ENTRY = (
    "entries AS e CROSS JOIN inodes AS i LEFT JOIN slices AS s"
    f" ON {_visible('s')} AND s.inode = i.inode AND start = 0"
    f" WHERE {_visible('e')} AND {_visible('i')} AND i.inode = e.inode"
)


def find(tx: Transaction, parents: Sequence[int], names: Sequence[bytes]) -> list[Head | None]:
    count = len(names)
    padded = -(-count // _STEP) * _STEP if count > 1 else 1
    pairs: list[object] = [0, bytearray()] * padded
    # sqlite3 binds a bytearray at once, and looks for an adapter of each `bytes`.
    pairs[: 2 * count : 2], pairs[1 : 2 * count : 2] = parents, map(bytearray, names)
    found: list[Head | None] = [None] * count
    for row in tx.db.all(_find_query(padded), *pairs, *tx.view * 3):
        found[row[0]] = row[1:]
    return found


def page(tx: Transaction, parent: int, after: bytes, limit: int) -> list[tuple[bytes, Head]]:
    query = (
        f"SELECT name, {_COLUMNS} FROM {_FROM_ENTRY}"
        " AND e.parent = ? AND name > ? ORDER BY name LIMIT ?"
    )
    return [(row[0], row[1:]) for row in tx.db.all(query, *tx.view * 3, parent, after, limit)]


@functools.cache
def _find_query(count: int) -> str:
    values = ", ".join(f"({number}, ?, ?)" for number in range(count))
    return (
        f"WITH asked (number, parent, name) AS (VALUES {values})"
        f" SELECT number, {_COLUMNS} FROM asked CROSS JOIN {_FROM_ENTRY}"
        " AND e.parent = asked.parent AND e.name = asked.name"
    )
