"""Rows of leases."""

from collections.abc import Sequence
from dataclasses import dataclass

from nvstore.protocol.extents import LeaseId, split_key
from nvstore_daemon.meta.db.database import Database, Row, column, value
from nvstore_daemon.meta.db.rows import Table

HEEDS_STAGING = 2
"""The client caches, but not the names in a round's staging."""
_CLIENTS = """
SELECT id, coalesce((SELECT name FROM volumes WHERE volumes.id = leases.volume), ''),
    coalesce((SELECT name FROM snapshots
              WHERE snapshots.volume = leases.volume AND generation = leases.snapshot), ''),
    host, pid, version, mount, opened_ns,
    (SELECT count(*) FROM holds WHERE lease = leases.id),
    (SELECT count(*) FROM locks WHERE lease = leases.id)
FROM leases WHERE volume <> 0 AND id > ? ORDER BY id LIMIT ?
"""
_VERSIONS = """
SELECT version, count(*) FROM leases WHERE volume <> 0 GROUP BY version ORDER BY 2 DESC LIMIT 16
"""


@dataclass(frozen=True, slots=True)
class LeaseRow:
    id: LeaseId
    volume: int
    """0 for a lease that only administers."""
    snapshot: int
    """A generation, or 0 for the live volume."""
    caches: int
    """0, 1 or HEEDS_STAGING."""
    term_ns: int
    watermark: int
    keys_closed_below: int
    host: str
    pid: int
    version: str
    mount: str
    opened_ns: int
    block: int
    token: int


LEASES = Table("leases", LeaseRow, ("id",))


class Reservations:
    """Tells which keys a commit may still name. One that it refuses is refused for ever."""

    def __init__(self, db: Database, upkeep_keys: tuple[LeaseId, int]) -> None:
        self._db = db
        self._closed_below: dict[LeaseId, int | None] = dict([upkeep_keys])

    def is_open(self, key: bytes) -> bool:
        lease, serial = split_key(key)
        if lease >> 63:
            return False
        if lease not in self._closed_below:
            self._closed_below[lease] = value(
                self._db, "SELECT keys_closed_below FROM leases WHERE id = ?", lease
            )
        closed_below = self._closed_below[lease]
        return closed_below is not None and serial >= closed_below


def ids(db: Database) -> list[LeaseId]:
    return column(db, "SELECT id FROM leases")


def host_of(db: Database, lease: LeaseId) -> str | None:
    found: str | None = value(db, "SELECT host FROM leases WHERE id = ?", lease)
    return found


def was_evicted(db: Database, lease: int) -> bool:
    return bool(value(db, "SELECT 1 FROM evictions WHERE lease = ?", lease))


def close_keys(db: Database, lease: LeaseId, below: int) -> None:
    db.run("UPDATE leases SET keys_closed_below = ? WHERE id = ?", below, lease)


def others_of_mount(db: Database, own: LeaseRow) -> list[LeaseRow]:
    return LEASES.select(db, "mount = ? AND mount <> '' AND id <> ?", own.mount, own.id)


def delete(db: Database, lease: LeaseId) -> None:
    db.run("DELETE FROM leases WHERE id = ?", lease)


def some_ending(db: Database) -> list[tuple[LeaseId, str]]:
    """Return leases that have yet to let go of all they held, and the fate of their ranks."""
    return db.all("SELECT lease, fate FROM ending_leases LIMIT 256")


def unmark_ending(db: Database, lease: LeaseId) -> None:
    db.run("DELETE FROM ending_leases WHERE lease = ?", lease)


def mark_ending(db: Database, rows: Sequence[tuple[LeaseId, str]]) -> None:
    db.run_many("INSERT INTO ending_leases VALUES (?, ?) ON CONFLICT DO NOTHING", rows)


def any_on_snapshot(db: Database, volume: int, generation: int) -> bool:
    return bool(LEASES.find(db, "volume = ? AND snapshot = ?", volume, generation))


def mounts_of(db: Database, volume: int) -> list[LeaseRow]:
    return LEASES.select(db, "mount <> '' AND volume = ?", volume)


def mounts_of_snapshot(db: Database, volume: int, generation: int) -> list[LeaseRow]:
    return LEASES.select(db, "mount <> '' AND volume = ? AND snapshot = ?", volume, generation)


def others_on_live(
    db: Database, volume: int, own: LeaseId, *, mounts: bool = False
) -> list[LeaseRow]:
    where = "volume = ? AND snapshot = 0 AND id <> ?"
    return LEASES.select(db, f"mount <> '' AND {where}" if mounts else where, volume, own)


def unless_own(db: Database, id: int, own: LeaseId) -> LeaseRow | None:
    return LEASES.find(db, "id = ? AND id <> ?", id, own)


def set_watermark(db: Database, lease: LeaseId, watermark: int) -> None:
    db.send("UPDATE leases SET watermark = ? WHERE id = ?", watermark, lease)


def count_clients(db: Database) -> int:
    return int(value(db, "SELECT count(*) FROM leases WHERE volume <> 0"))


def with_token(db: Database, token: int) -> list[LeaseId]:
    return column(db, "SELECT id FROM leases WHERE token = ?", token)


def clients(db: Database, after: int, limit: int) -> list[Row]:
    return db.all(_CLIENTS, after, limit)


def is_client(db: Database, id: int) -> bool:
    return bool(LEASES.find(db, "id = ? AND volume <> 0", id))


def forget_evictions(db: Database, before_ns: int) -> None:
    db.run("DELETE FROM evictions WHERE evicted_ns < ?", before_ns)


def note_eviction(db: Database, lease: int, now_ns: int) -> None:
    db.run("INSERT INTO evictions VALUES (?, ?)", lease, now_ns)


def count_by_version(db: Database) -> list[tuple[str, int]]:
    return db.all(_VERSIONS)
