"""Extents and their copies.

Members of `runs` are read as if they had rows, and get them to change.
"""

import itertools
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass

from nvstore.protocol.extents import Copy, DeviceId, Extent, ExtentId, Key
from nvstore.protocol.layout import Layout
from nvstore.protocol.runs import extent_of
from nvstore_daemon.meta.db import backups, runs
from nvstore_daemon.meta.db.database import (
    Database,
    all_in,
    column,
    column_in,
    read_ahead_in,
    value,
)
from nvstore_daemon.meta.db.transaction import Transaction

COPY_BYTES = "((extents.size_bytes + data_shards - 1) / data_shards + 4095) / 4096 * 4096"
"""Of each copy of a row of `extents`."""
_SIZES = "SELECT id, size_bytes FROM extents WHERE id IN"


@dataclass(frozen=True, slots=True)
class ExtentRow:
    """An extent, with what only the server knows of it."""

    extent: Extent
    width: int
    """How many copies or shards it should have."""
    damaged: frozenset[Key]
    short: bool
    """It has too few copies, or they are too close together."""

    @property
    def layout(self) -> Layout:
        parity_shards = self.extent.parity_shards
        copies = parity_shards + 1 if parity_shards else self.width
        return Layout(copies, self.extent.data_shards, parity_shards)


def load(db: Database, ids: Iterable[ExtentId]) -> dict[ExtentId, Extent]:
    found = _load_rows(db, ids := list(ids))
    for row, numbers in runs.members_among(db, (id for id in ids if id not in found)):
        found.update((one.id, one) for one in row.extents(numbers))
    return found


def _load_rows(db: Database, ids: list[ExtentId]) -> dict[ExtentId, Extent]:
    rows = all_in(
        db,
        "SELECT id, size_bytes, digest, data_shards, parity_shards, key, device, shard, encoding"
        " FROM extents JOIN copies ON extent = id WHERE id IN",
        ids,
    )
    copies: dict[ExtentId, list[Copy]] = {}
    for row in rows:
        copies.setdefault(row[0], []).append(Copy(*row[5:]))
    firsts = {row[0]: row for row in rows}
    return {id: Extent(id, row[1], tuple(copies[id]), *row[2:5]) for id, row in firsts.items()}


def load_stored(db: Database, ids: Iterable[ExtentId]) -> list[ExtentRow]:
    found = _load_rows(db, ids := list(ids))
    query = "SELECT id, wanted_copies, short FROM extents WHERE id IN"
    flagged = "SELECT key FROM copies WHERE damaged = 1 AND extent IN"
    damaged = frozenset(key for (key,) in all_in(db, flagged, list(found)))
    stored = [
        ExtentRow(
            found[id], width, damaged.intersection(c.key for c in found[id].copies), bool(short)
        )
        for id, width, short in all_in(db, query, list(found))
    ]
    for row, numbers in runs.members_among(db, (id for id in ids if id not in found)):
        stored += stored_members(row, numbers)
    return stored


def stored_members(row: runs.RunRow, numbers: Iterable[int]) -> list[ExtentRow]:
    return [
        ExtentRow(one, row.width, frozenset(), bool(row.crowded)) for one in row.extents(numbers)
    ]


def insert(
    tx: Transaction, new: Sequence[Extent], layout: Layout, crowded: Container[bytes]
) -> None:
    """`crowded` has the ids of those with too many copies in one rack."""
    rows = []
    for one in new:
        width = layout.width if one.parity_shards else layout.copies
        short = int(one.id in crowded or len(one.copies) < width)
        shape = (one.data_shards, one.parity_shards, width)
        rows.append((one.id, one.size_bytes, one.digest, *shape, short, tx.stamp))
    tx.db.run_many("INSERT INTO extents VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows)
    _insert_copies(tx, [(one.id, copy) for one in new for copy in one.copies])
    if uncoded := [(one.id, tx.now_ns) for one in new if one.parity_shards < layout.parity_shards]:
        tx.db.run_many("INSERT INTO repacks VALUES (?, ?, 0)", uncoded)


def add_copies(tx: Transaction, extent: ExtentId, copies: Sequence[Copy]) -> None:
    runs.expand(tx, [extent])
    _insert_copies(tx, [(extent, copy) for copy in copies])


def reshape(tx: Transaction, old: Extent, new: Extent, short: bool) -> None:
    """Put a whole set of copies in the place of another. It keeps its stamp, for backups' sake."""
    runs.expand(tx, [old.id])
    given_up = [(old.id, copy.key) for copy in old.copies if copy not in new.copies]
    _condemn_copies(tx, "extent = ? AND key = ?", given_up)  # While the row still has their size.
    tx.db.run(
        "UPDATE extents SET digest = ?, data_shards = ?, parity_shards = ?, wanted_copies = ?,"
        " short = ? WHERE id = ?",
        *(new.digest, new.data_shards, new.parity_shards, len(new.copies), int(short), new.id),
    )
    _insert_copies(tx, [(new.id, copy) for copy in new.copies if copy not in old.copies])


def offer_for_coding(tx: Transaction, ids: Sequence[ExtentId]) -> None:
    """Have compaction pack those that are still copies."""
    tx.db.run_many(
        "INSERT INTO repacks SELECT id, ?, 0 FROM extents WHERE id = ? AND parity_shards = 0"
        " ON CONFLICT DO NOTHING",
        [(tx.now_ns, id) for id in ids],
    )


def withdraw_from_coding(tx: Transaction, ids: Sequence[ExtentId]) -> None:
    tx.db.run_many("DELETE FROM repacks WHERE extent = ? AND thinned = 0", [(id,) for id in ids])


def still_condemned(tx: Transaction, copies: Sequence[Copy]) -> list[Copy]:
    """Return these from the first on that a device which is up has yet to delete."""
    query = (
        "SELECT 1 FROM condemned JOIN devices ON id = device"
        " WHERE device = ? AND key = ? AND state = 'up'"
    )
    return list(itertools.dropwhile(lambda c: not tx.db.all(query, c.device, c.key), copies))


def _insert_copies(tx: Transaction, copies: Sequence[tuple[ExtentId, Copy]]) -> None:
    tx.db.run_many(
        "INSERT INTO copies VALUES (?, ?, ?, ?, ?, 0)",
        [(extent, copy.key, copy.device, copy.shard, copy.encoding) for extent, copy in copies],
    )


def mark_short(tx: Transaction, marks: dict[ExtentId, bool]) -> None:
    runs.expand(tx, marks)
    rows = [(int(short), id) for id, short in marks.items()]
    tx.db.run_many("UPDATE extents SET short = ? WHERE id = ?", rows)


def mark_damaged(tx: Transaction, device: DeviceId, keys: Sequence[Key]) -> None:
    in_runs = (key for key, holder in runs.holders_of(tx.db, keys).items() if holder == device)
    runs.expand(tx, map(extent_of, in_runs))
    mark = "UPDATE copies SET damaged = 1 WHERE device = ? AND key = ? AND damaged = 0"
    if count := sum(tx.db.run(mark, device, key) for key in keys):
        tally = "UPDATE devices SET damaged_copies = damaged_copies + ? WHERE id = ?"
        tx.db.run(tally, count, device)


def condemn(tx: Transaction, ids: list[ExtentId]) -> None:
    """They have rows of their own."""
    rows = [(extent,) for extent in ids]
    _condemn_copies(tx, "extent = ?", rows)
    tx.db.run_many("DELETE FROM extents WHERE id = ?", rows)
    tx.db.run_many("DELETE FROM repacks WHERE extent = ?", rows)


def condemn_copy(tx: Transaction, extent: ExtentId, key: Key) -> None:
    runs.expand(tx, [extent])
    _condemn_copies(tx, "extent = ? AND key = ?", [(extent, key)])


def _condemn_copies(tx: Transaction, where: str, rows: Sequence[tuple[bytes, ...]]) -> None:
    if not rows:
        return
    marks = backups.marks(tx)
    # Only a client that has lied about its own keys can make these clash, and upkeep must go on.
    tx.db.run_many(
        f"INSERT INTO condemned SELECT device, key, {COPY_BYTES},"
        " CASE WHEN stamp <= ? THEN ? WHEN stamp <= ? THEN ? ELSE 0 END"
        f" FROM copies JOIN extents ON id = extent WHERE {where} ON CONFLICT DO NOTHING",
        [(*marks, *row) for row in rows],
    )
    tx.db.run_many(f"DELETE FROM copies WHERE {where}", rows)


def sizes(db: Database, ids: Sequence[ExtentId]) -> list[tuple[ExtentId, int]]:
    return all_in(db, _SIZES, ids)


def read_ahead_sizes(db: Database, ids: Sequence[ExtentId]) -> None:
    read_ahead_in(db, _SIZES, ids)


def has_row(db: Database, id: ExtentId) -> bool:
    return bool(value(db, "SELECT 1 FROM extents WHERE id = ?", id))


def without_slices(db: Database, ids: Sequence[ExtentId]) -> list[ExtentId]:
    return column_in(
        db,
        "SELECT id FROM extents"
        " WHERE NOT EXISTS (SELECT 1 FROM slices WHERE extent = extents.id) AND id IN",
        ids,
    )


def with_rows_in(db: Database, run: bytes) -> list[ExtentId]:
    return column(db, "SELECT id FROM extents WHERE id >= ? AND id <= ?", *runs.id_range(run))


def damaged_after(db: Database, after: bytes, limit: int) -> list[ExtentId]:
    query = "SELECT DISTINCT extent FROM copies WHERE damaged = 1 AND extent > ?"
    return column(db, f"{query} ORDER BY extent LIMIT ?", after, limit)


def short_after(db: Database, after: bytes, limit: int) -> list[ExtentId]:
    query = "SELECT id FROM extents WHERE short = 1 AND id > ? ORDER BY id LIMIT ?"
    return column(db, query, after, limit)
