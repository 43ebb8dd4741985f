"""The keys that have changed in a volume which is being mirrored.

An index on `born` would answer the same question, but every create in every volume would pay for
it, and building it would hold up a large server for minutes. This table starts empty, and has rows
only for volumes with a base, and only since their oldest.

A row says that something *may* differ. What does is found by comparing two snapshots there, so a
row too many costs a look and no data. Data is noted by windows rather than by slices, which
compaction joins and repoints without passing through here.
"""

from collections.abc import Sequence

import msgpack

from nvstore.protocol.limits import WINDOW_BYTES
from nvstore.protocol.mirrors import PageKind
from nvstore.protocol.slices import window_start
from nvstore_daemon.meta.db import mirrors
from nvstore_daemon.meta.db.database import Row, value
from nvstore_daemon.meta.db.schema import LIVE
from nvstore_daemon.meta.db.transaction import Transaction

KINDS = {kind.name.lower(): int(kind) for kind in PageKind if kind < PageKind.DATA} | dict.fromkeys(
    ("slices", "long_slices"), int(PageKind.DATA)
)
"""Of each versioned table."""

_STEP_ROWS = 2048
_KEY = "kind, inode, name, start"
_NOTE = (
    f"INSERT INTO changed_keys VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (volume, {_KEY})"
    " DO UPDATE SET generation = excluded.generation,"
    " stop = CASE WHEN excluded.stop > changed_keys.stop"
    " THEN excluded.stop ELSE changed_keys.stop END"
)


def note(tx: Transaction, table: str, rows: Sequence[Row]) -> None:
    """Each row starts with its key. In a slice the length follows."""
    kind, volume = KINDS[table], tx.volume
    if kind == PageKind.DATA:
        keys = {
            (row[0], b"", window_start(row[1]), window_start(row[1] + row[2] - 1) + WINDOW_BYTES)
            for row in rows
        }
    else:
        named = kind in (PageKind.ENTRIES, PageKind.XATTRS)
        keys = {(row[0], row[1] if named else b"", 0, 0) for row in rows}
    if keys:
        tx.db.run_many(_NOTE, [(volume.id, kind, *key, volume.generation) for key in sorted(keys)])


def after(tx: Transaction, kind: int, key: tuple[int, bytes, int], limit: int) -> list[Row]:
    """Return the inode, name, start, stop and generation of the next ones of a kind."""
    return tx.db.all(
        "SELECT inode, name, start, stop, generation FROM changed_keys WHERE volume = ?"
        " AND kind = ? AND (inode, name, start) > (?, ?, ?) ORDER BY inode, name, start LIMIT ?",
        *(tx.volume.id, kind, *key, limit),
    )


def forget_some(tx: Transaction, position: bytes | None) -> bytes | None:
    """Delete rows that no base needs. Return where to go on, or None at the end."""
    volume = tx.volume.id
    rows = tx.db.all(
        f"SELECT {_KEY}, generation FROM changed_keys WHERE volume = ? AND ({_KEY}) > (?, ?, ?, ?)"
        f" ORDER BY {_KEY} LIMIT ?",
        *(volume, *(msgpack.unpackb(position) if position else (-1, 0, b"", 0)), _STEP_ROWS),
    )
    if not rows:
        return None
    oldest = value(tx.db, mirrors.OLDEST_BASE, volume) or LIVE
    tx.db.run_many(
        "DELETE FROM changed_keys"
        " WHERE volume = ? AND kind = ? AND inode = ? AND name = ? AND start = ?",
        [(volume, *row[:4]) for row in rows if row[4] <= oldest],
    )
    return msgpack.packb(rows[-1][:4]) if len(rows) == _STEP_ROWS else None
