"""Holds: a lease's word that it has an inode open, which keeps it and its checkpoint whole."""

from collections.abc import Sequence

from nvstore_daemon.meta.db.database import value
from nvstore_daemon.meta.db.inodes import UNHELD as UNHELD
from nvstore_daemon.meta.db.schema import LIVE
from nvstore_daemon.meta.db.transaction import Transaction


def add(tx: Transaction, inodes: Sequence[int]) -> None:
    tx.db.run_many(
        "INSERT INTO holds SELECT volume, inode, ?, round FROM inodes"
        f" WHERE volume = ? AND inode = ? AND died = {LIVE} ON CONFLICT DO NOTHING",
        [(tx.lease.id, tx.lease.volume, inode) for inode in inodes],
    )


def remove(tx: Transaction, inodes: Sequence[int]) -> None:
    tx.db.run_many(
        "DELETE FROM holds WHERE volume = ? AND inode = ? AND lease = ?",
        [(tx.lease.volume, inode, tx.lease.id) for inode in inodes],
    )


def by_caller(tx: Transaction, inode: int) -> bool:
    query = "SELECT 1 FROM holds WHERE volume = ? AND inode = ? AND lease = ?"
    return bool(value(tx.db, query, tx.volume.id, inode, tx.lease.id))
