"""Rows of volumes, their snapshots, and the long jobs on them."""

import enum
from dataclasses import dataclass

from nvstore.base.errors import NotFound
from nvstore.base.text import quoted
from nvstore.protocol.layout import Layout
from nvstore.protocol.limits import ROOT_INODE, is_label
from nvstore.protocol.volumes import VolumeId
from nvstore_daemon.meta.db.database import Database, value
from nvstore_daemon.meta.db.rows import Table

NOT_DELETED = "state IN ('ready', 'cloning', 'restoring', 'mirror')"
_ANY_RESERVED = f"SELECT 1 FROM volumes WHERE reserved_bytes > 0 AND {NOT_DELETED} LIMIT 1"
_PURGEABLE = "state = 'deleted' AND purge_at_ns <= ?"
_FEW = " LIMIT 256"
_EXPIRED = (
    "state = 'ready' AND expires_ns BETWEEN 1 AND ?"
    " AND NOT EXISTS (SELECT 1 FROM leases WHERE volume = volumes.id)"
)
_SCHEDULED = "state IN ('ready', 'mirror') AND snapshot_every_ns > 0"
_WITH_EXPIRED = (
    "state = 'ready'"
    " AND EXISTS (SELECT 1 FROM checkpoints WHERE volume = volumes.id AND phase = 'expired')"
)


@dataclass(slots=True)
class VolumeRow:
    id: VolumeId
    name: str
    state: str
    copies: int
    size_bytes: int
    used_bytes: int
    inodes: int
    created_ns: int
    next_inode: int = ROOT_INODE
    generation: int = 1
    frozen: int = 0
    """The generation of the newest snapshot. Rows born up to it must outlive their death."""
    snapshot_every_ns: int = 0
    snapshot_keep: int = 0
    purge_at_ns: int = 0
    data_shards: int = 1
    parity_shards: int = 0
    block: int = 0
    max_inodes: int = 0
    reserved_bytes: int = 0
    bytes_per_s: int = 0
    operations_per_s: int = 0
    expires_ns: int = 0

    @property
    def layout(self) -> Layout:
        return Layout(self.copies, self.data_shards, self.parity_shards)


@dataclass(frozen=True, slots=True)
class Snapshot:
    volume: VolumeId
    generation: int
    name: str
    created_ns: int
    used_bytes: int
    inodes: int
    scheduled: int


class JobKind(enum.StrEnum):
    CLONE = "clone"
    RESTORE = "restore"
    SWEEP = "sweep"
    PURGE = "purge"
    IMPORT = "import"
    REWIND = "rewind"
    """A restore of a mirror's live rows, which its readers do not see."""


@dataclass(slots=True)
class Job:
    volume: VolumeId
    kind: str
    source: int = 0
    generation: int = 0
    """With `source`, the snapshot that the job reads."""
    stage: int = 0
    position: bytes | None = None


VOLUMES = Table("volumes", VolumeRow, ("id",))
SNAPSHOTS = Table("snapshots", Snapshot, ("volume", "generation"))
JOBS = Table("jobs", Job, ("volume", "kind"))


def find(db: Database, name: str) -> VolumeRow | None:
    return VOLUMES.find(db, f"name = ? AND {NOT_DELETED}", name) if is_label(name) else None


def require(db: Database, name: str) -> VolumeRow:
    if volume := find(db, name):
        return volume
    raise NotFound(f"there is no volume {quoted(name[:80])}; see `nvstore volume list`")


def find_snapshot(db: Database, volume: VolumeRow, name: str) -> Snapshot | None:
    if not is_label(name):
        return None
    return SNAPSHOTS.find(db, "volume = ? AND name = ?", volume.id, name)


def require_snapshot(db: Database, volume: VolumeRow, name: str) -> Snapshot:
    if snapshot := find_snapshot(db, volume, name):
        return snapshot
    raise NotFound(
        f"volume '{volume.name}' has no snapshot {quoted(name[:80])};"
        f" see `nvstore snapshot list {volume.name}`"
    )


def most_redundancy(db: Database) -> tuple[int | None, int | None]:
    """Return the most copies of any volume, and the most parity shards."""
    return db.all("SELECT max(copies), max(parity_shards) FROM volumes")[0]


def widest(db: Database) -> int:
    """Return the most nodes that any volume's layout needs."""
    layouts = "SELECT max(copies), max(data_shards + parity_shards) FROM volumes"
    return int(max(n or 1 for n in db.all(layouts)[0]))


def has_any(db: Database) -> bool:
    return bool(db.all("SELECT 1 FROM volumes LIMIT 1"))


def reserving(db: Database) -> list[VolumeRow]:
    return VOLUMES.select(db, f"reserved_bytes > 0 AND {NOT_DELETED}")


def skip_inodes(db: Database, count: int) -> None:
    db.run("UPDATE volumes SET next_inode = next_inode + ?", count)


def most_copies(db: Database) -> int:
    return int(value(db, "SELECT max(copies) FROM volumes WHERE state IN ('ready', 'mirror')") or 0)


def unpurged(db: Database) -> list[VolumeRow]:
    return VOLUMES.select(db, "state <> 'purging' ORDER BY name")


def if_unpurged(db: Database, id: int) -> VolumeRow | None:
    return VOLUMES.find(db, "id = ? AND state <> 'purging'", id)


def if_not_deleted(db: Database, id: int) -> VolumeRow | None:
    return VOLUMES.find(db, f"id = ? AND {NOT_DELETED}", id)


def a_user_of(db: Database, extent: bytes) -> VolumeRow | None:
    return VOLUMES.find(db, "id = (SELECT volume FROM slices WHERE extent = ? LIMIT 1)", extent)


def read_ahead_any_reserving(db: Database) -> None:
    db.read_ahead(_ANY_RESERVED)


def any_reserving(db: Database) -> bool:
    return bool(value(db, _ANY_RESERVED))


def others(db: Database, id: int) -> list[VolumeRow]:
    return VOLUMES.select(db, f"id <> ? AND {NOT_DELETED}", id)


def count(db: Database) -> int:
    return int(value(db, f"SELECT count(*) FROM volumes WHERE {NOT_DELETED}"))


def names(db: Database) -> dict[int, str]:
    return dict(db.all("SELECT id, name FROM volumes"))


def listing(db: Database, with_deleted: bool) -> list[VolumeRow]:
    where = "state <> 'purging'" if with_deleted else NOT_DELETED
    return VOLUMES.select(db, f"{where} ORDER BY name, id")


def deleted(db: Database, name: str) -> list[VolumeRow]:
    """The newest first."""
    return VOLUMES.select(db, "name = ? AND state = 'deleted' ORDER BY id DESC", name)


def name_of(db: Database, id: int) -> str:
    return str(value(db, "SELECT name FROM volumes WHERE id = ?", id) or "")


def if_ready(db: Database, id: int) -> VolumeRow | None:
    return VOLUMES.find(db, "id = ? AND state = 'ready'", id)


def limited(db: Database) -> list[VolumeRow]:
    return VOLUMES.select(db, "bytes_per_s > 0 OR operations_per_s > 0")


def some_purgeable(db: Database, now_ns: int) -> list[VolumeRow]:
    return VOLUMES.select(db, _PURGEABLE + _FEW, now_ns)


def some_expired(db: Database, now_ns: int) -> list[VolumeRow]:
    return VOLUMES.select(db, _EXPIRED + _FEW, now_ns)


def with_schedule(db: Database) -> list[VolumeRow]:
    return VOLUMES.select(db, _SCHEDULED)


def with_expired_checkpoints(db: Database) -> list[VolumeRow]:
    return VOLUMES.select(db, _WITH_EXPIRED)
