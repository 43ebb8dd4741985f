"""Rows of mirrors, and which snapshot a mirror's reader sees.

A pass changes a mirror's live rows, which no reader sees. Readers get the snapshot `shown`, and
publishing a pass moves that one number.
"""

import enum
from dataclasses import dataclass
from typing import Any

from nvstore.base.errors import Busy, ReadOnly, TryAgain
from nvstore.protocol.limits import CACHE_RIGHT_S
from nvstore.protocol.mirrors import Base, MirrorPeer
from nvstore.protocol.request import Access, Request
from nvstore_daemon.meta.db.database import Database, value
from nvstore_daemon.meta.db.leases import LeaseRow
from nvstore_daemon.meta.db.rows import Table
from nvstore_daemon.meta.db.volumes import JOBS, SNAPSHOTS, Snapshot, VolumeRow

_RECALL_NS = int(2 * CACHE_RIGHT_S * 1e9)
_PINS = "mirror_pins JOIN attachments USING (lease)"
_SPENT = "SELECT generation FROM mirror_snapshots WHERE volume = ? AND use = 'spent'"
_SUBJECTS = ("inode", "parent", "directory", "start")
"""The first of these that a request has is the inode that it is about."""


@dataclass(slots=True)
class Mirror:
    """It outlives a promotion, to say which source is refused."""

    volume: int
    source_cluster: bytes
    source_volume: int
    source_name: str
    shown: int = 0
    """A generation, as are `base` and `promoted`. 0 is none."""
    base: int = 0
    """What the live rows are between passes: `shown`, or 0 if they start from nothing."""
    target: str = ""
    """The source's snapshot that an unfinished pass leads to."""
    target_ns: int = 0
    position: bytes = b""
    unsure_until: bytes = b""
    writer: int = 0
    recalling_ns: int = 0
    """When `shown` moved, until no cache has the snapshot before it."""
    promoted: int = 0

    @property
    def source(self) -> MirrorPeer:
        return MirrorPeer(self.source_cluster, self.source_volume, self.source_name)


class Use(enum.StrEnum):
    TAKEN = "taken"
    DELIVERED = "delivered"
    PROMOTED = "promoted"
    """What the volume showed when it was promoted. Mirroring back starts from it."""
    SPENT = "spent"
    """Of either end. Upkeep deletes it once nobody reads it."""


@dataclass(slots=True)
class MirrorSnapshot:
    """Invariant: unless it is spent, `changed_keys` has every key at which the live rows differ."""

    volume: int
    generation: int
    use: str
    peer_cluster: bytes
    peer_volume: int
    peer_name: str
    since_ns: int

    @property
    def peer(self) -> MirrorPeer:
        return MirrorPeer(self.peer_cluster, self.peer_volume, self.peer_name)


MIRRORS = Table("mirrors", Mirror, ("volume",))
MIRROR_SNAPSHOTS = Table("mirror_snapshots", MirrorSnapshot, ("volume", "generation"))
OLDEST_BASE = "SELECT min(generation) FROM mirror_snapshots WHERE volume = ? AND use <> 'spent'"
WHOLE = (
    "SELECT volume FROM mirrors WHERE promoted = 0 AND shown > 0 AND base = shown AND target = ''"
    " AND NOT EXISTS (SELECT 1 FROM jobs WHERE jobs.volume = mirrors.volume AND kind = 'rewind')"
)
"""The mirrors whose live rows are what they show."""


def find(db: Database, volume: int) -> Mirror | None:
    """None once it has been promoted."""
    return MIRRORS.find(db, "volume = ? AND promoted = 0", volume)


def is_rewinding(db: Database, volume: int) -> bool:
    return bool(JOBS.find(db, "volume = ? AND kind = 'rewind'", volume))


def stop_rewinding(db: Database, volume: int) -> None:
    db.run("DELETE FROM jobs WHERE volume = ? AND kind = 'rewind'", volume)


def is_whole(db: Database, volume: int) -> bool:
    return bool(value(db, f"{WHOLE} AND volume = ?", volume))


def snapshot_at(db: Database, volume: int, generation: int) -> Snapshot | None:
    return SNAPSHOTS.find(db, "volume = ? AND generation = ?", volume, generation)


def bases(db: Database, volume: int) -> dict[int, Base]:
    """By generation, oldest first."""
    rows = db.all(
        "SELECT generation, name, created_ns, peer_cluster, peer_volume, peer_name"
        " FROM mirror_snapshots JOIN snapshots USING (volume, generation)"
        " WHERE volume = ? AND use <> 'spent' ORDER BY generation",
        volume,
    )
    return {row[0]: Base(row[1], row[2], MirrorPeer(*row[3:])) for row in rows}


def mark(
    db: Database, volume: int, generation: int, use: Use, peer: MirrorPeer, now_ns: int
) -> None:
    other_end = (peer.cluster, peer.volume_id, peer.name)
    MIRROR_SNAPSHOTS.save(db, MirrorSnapshot(volume, generation, use, *other_end, now_ns))


def unmark(db: Database, volume: int, generation: int) -> None:
    db.run("DELETE FROM mirror_snapshots WHERE volume = ? AND generation = ?", volume, generation)


def refusal(volume: VolumeRow) -> ReadOnly:
    return ReadOnly(f"volume '{volume.name}' is a mirror; `nvstore mirror promote` ends that")


def generation_for(
    db: Database, volume: VolumeRow, lease: LeaseRow, request: Request[Any] | None, now_ns: int
) -> int:
    """Return the snapshot in which to answer a mirror's client."""
    if request is not None and request.ACCESS is Access.WRITE:
        raise refusal(volume)
    mirror = find(db, volume.id)
    if mirror is None or not mirror.shown:
        raise Busy(f"mirror '{volume.name}' has yet to finish its first pass")
    if volume.block and (pinned := pin_of(db, lease.id)):
        return pinned
    if abs(now_ns - mirror.recalling_ns) < _RECALL_NS:
        # An answer from the new snapshot could else be followed by a cached one from the old.
        raise TryAgain(f"mirror '{volume.name}' is changing to its next snapshot")
    inode = next((getattr(request, name) for name in _SUBJECTS if hasattr(request, name)), 0)
    return _last_to_see(db, mirror, inode) if inode and not volume.block else mirror.shown


def _last_to_see(db: Database, mirror: Mirror, inode: int) -> int:
    """What is open when a pass removes it goes on being read, in the last snapshot to name it."""
    earlier = db.all(f"{_SPENT} AND generation < ? ORDER BY 1 DESC", mirror.volume, mirror.shown)
    for (generation,) in [(mirror.shown,), *earlier] if earlier else []:
        if value(db, f"SELECT {_named('?', '?')}", mirror.volume, inode, generation, generation):
            return int(generation)
    return mirror.shown


def _named(volume: str, inode: str) -> str:
    return (
        f"EXISTS (SELECT 1 FROM inodes WHERE inodes.volume = {volume} AND inodes.inode = {inode}"
        " AND born <= ? AND died > ? AND links > 0)"
    )


def has_open_file(db: Database, volume: int, generation: int) -> bool:
    """Whether this spent snapshot is the last to name something that a client has open."""
    mirror = find(db, volume)
    if mirror is None or generation > mirror.shown:
        return False
    following = value(db, f"{_SPENT} AND generation > ? ORDER BY 1 LIMIT 1", volume, generation)
    later = min(mirror.shown, following or mirror.shown)
    named = _named("holds.volume", "holds.inode")
    query = f"SELECT 1 FROM holds WHERE volume = ? AND {named} AND NOT {named} LIMIT 1"
    return bool(value(db, query, volume, generation, generation, later, later))


def pin_of(db: Database, lease: int) -> int:
    """A file system above a disk would not survive its blocks changing, so an attachment stays."""
    return value(db, f"SELECT generation FROM {_PINS} WHERE lease = ?", lease) or 0


def pin(db: Database, lease: int, volume: int, generation: int) -> None:
    db.run(
        "INSERT INTO mirror_pins VALUES (?, ?, ?)"
        " ON CONFLICT (lease) DO UPDATE SET generation = excluded.generation",
        *(lease, volume, generation),
    )


def is_pinned(db: Database, volume: int, generation: int) -> bool:
    query = f"SELECT 1 FROM {_PINS} WHERE volume = ? AND generation = ? LIMIT 1"
    return bool(value(db, query, volume, generation))


def forget_pins(db: Database, volume: int, generation: int) -> None:
    db.run("DELETE FROM mirror_pins WHERE volume = ? AND generation = ?", volume, generation)


def spent_after(db: Database, after: tuple[int, int]) -> list[MirrorSnapshot]:
    """Return up to eight."""
    where = "use = 'spent' AND (volume, generation) > (?, ?) ORDER BY volume, generation LIMIT 8"
    return MIRROR_SNAPSHOTS.select(db, where, *after)


def unpromoted(db: Database, volume: int | None) -> list[Mirror]:
    """Of this volume, or of all."""
    where, own = ("TRUE", []) if volume is None else ("volume = ?", [volume])
    return MIRRORS.select(db, f"promoted = 0 AND {where}", *own)


def unspent(db: Database, volume: int | None) -> list[MirrorSnapshot]:
    """Of this volume, or of all."""
    where, own = ("TRUE", []) if volume is None else ("volume = ?", [volume])
    return MIRROR_SNAPSHOTS.select(db, f"use <> 'spent' AND {where}", *own)


def if_promoted(db: Database, volume: int) -> Mirror | None:
    return MIRRORS.find(db, "volume = ? AND promoted > 0", volume)
