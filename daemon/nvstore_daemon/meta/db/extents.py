"""Extents and their copies."""

from collections.abc import Iterable

from nvstore.protocol.extents import Copy, Extent, ExtentId
from nvstore_daemon.meta.db.database import Database, all_in


def load(db: Database, ids: Iterable[ExtentId]) -> dict[ExtentId, Extent]:
    rows = all_in(
        db,
        "SELECT id, size_bytes, digest, data_shards, parity_shards, key, device, shard, encoding"
        " FROM extents JOIN copies ON extent = id WHERE id IN",
        list(ids),
    )
    copies: dict[ExtentId, list[Copy]] = {}
    for row in rows:
        copies.setdefault(row[0], []).append(Copy(*row[5:]))
    firsts = {row[0]: row for row in rows}
    return {id: Extent(id, row[1], tuple(copies[id]), *row[2:5]) for id, row in firsts.items()}


def insert(db: Database, extent: Extent, wanted_copies: int) -> bool:
    """Return False if an earlier commit recorded the extent."""
    if not db.run(
        "INSERT INTO extents VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
        extent.id,
        extent.size_bytes,
        extent.digest,
        extent.data_shards,
        extent.parity_shards,
        wanted_copies,
        int(len(extent.copies) < wanted_copies),
    ):
        return False
    db.run_many(
        "INSERT INTO copies VALUES (?, ?, ?, ?, ?, 0)",
        [(extent.id, copy.key, copy.device, copy.shard, copy.encoding) for copy in extent.copies],
    )
    return True


def condemn(db: Database, ids: list[ExtentId], now_ns: int) -> None:
    rows = [(extent,) for extent in ids]
    db.run_many(
        "INSERT INTO condemned SELECT device, key, ? FROM copies WHERE extent = ?",
        [(now_ns, extent) for extent in ids],
    )
    db.run_many("DELETE FROM copies WHERE extent = ?", rows)
    db.run_many("DELETE FROM extents WHERE id = ?", rows)
