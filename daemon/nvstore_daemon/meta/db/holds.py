"""Holds: a lease's word that it has an inode open, which keeps it and its checkpoint whole."""

from collections.abc import Sequence

from nvstore.protocol.extents import LeaseId
from nvstore_daemon.meta.db.database import Database, delete_some, value
from nvstore_daemon.meta.db.leases import LEASES, LeaseRow
from nvstore_daemon.meta.db.schema import LIVE
from nvstore_daemon.meta.db.transaction import Transaction

_SNAPSHOT = 0
"""In place of an inode: the lease has the top of its snapshot open."""
_ANY_IF_MIRROR = "(SELECT promoted FROM mirrors WHERE volume = ? AND promoted = 0)"
"""A mirror's readers open what its snapshots have, which a pass may have removed."""


def add(tx: Transaction, inodes: Sequence[int]) -> None:
    tx.db.run_many(
        "INSERT INTO holds SELECT volume, inode, ?, round FROM inodes"
        f" WHERE volume = ? AND inode = ? AND died >= coalesce({_ANY_IF_MIRROR}, {LIVE})"
        " ON CONFLICT DO NOTHING",
        [(tx.lease.id, tx.lease.volume, inode, tx.lease.volume) for inode in inodes],
    )


def remove(tx: Transaction, inodes: Sequence[int]) -> None:
    tx.db.run_many(
        "DELETE FROM holds WHERE volume = ? AND inode = ? AND lease = ?",
        [(tx.lease.volume, inode, tx.lease.id) for inode in inodes],
    )


def keep_snapshot(tx: Transaction, kept: bool) -> None:
    remove(tx, [_SNAPSHOT])
    if kept:
        tx.db.run("INSERT INTO holds VALUES (?, ?, ?, 0)", tx.lease.volume, _SNAPSHOT, tx.lease.id)


def keeper_of_snapshot(tx: Transaction, volume: int, generation: int) -> LeaseRow | None:
    held = "snapshot = ? AND id IN (SELECT lease FROM holds WHERE volume = ? AND inode = ?)"
    keepers = LEASES.select(tx.db, held, generation, volume, _SNAPSHOT)
    return next((lease for lease in keepers if tx.presence.is_connected(lease.id)), None)


def by_caller(tx: Transaction, inode: int) -> bool:
    query = "SELECT 1 FROM holds WHERE volume = ? AND inode = ? AND lease = ?"
    return bool(value(tx.db, query, tx.volume.id, inode, tx.lease.id))


def release_some(db: Database, lease: LeaseId) -> bool:
    """Return whether that was all."""
    return delete_some(db, "holds", ("volume", "inode", "lease"), "lease = ?", lease)
