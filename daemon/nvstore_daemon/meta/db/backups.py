"""Which deleted copies a metadata backup still needs.

A backup's id is the stamp at which it began. A condemned copy records the newest backup if that
may name its extent, and is deleted only when that one and all before it have run out.
"""

from nvstore_daemon.meta.db.database import one, value
from nvstore_daemon.meta.db.schema import LIVE
from nvstore_daemon.meta.db.transaction import Transaction


def begin(tx: Transaction, held_until_ns: int) -> int:
    """Until `finish`, the backup may come to name any extent."""
    tx.db.run("DELETE FROM backups WHERE held_until_ns <= ?", tx.now_ns)
    tx.db.run("INSERT INTO backups VALUES (?, ?, ?)", tx.stamp, LIVE, held_until_ns)
    return tx.stamp


def finish(tx: Transaction, backup: int) -> None:
    tx.db.run("UPDATE backups SET last_stamp = ? WHERE id = ?", tx.stamp, backup)


def forget(tx: Transaction, backup: int) -> None:
    tx.db.run("DELETE FROM backups WHERE id = ?", backup)


def forget_unfinished(tx: Transaction) -> None:
    """As a server starts: the one before it stopped in the middle of these."""
    tx.db.run("DELETE FROM backups WHERE last_stamp = ?", LIVE)


def forget_all(tx: Transaction) -> None:
    tx.db.run("DELETE FROM backups")


def newest(tx: Transaction) -> tuple[int, int]:
    """Return its id, and the stamp of the last extent that any backup may name."""
    query = "SELECT max(id), max(last_stamp) FROM backups WHERE held_until_ns > ?"
    id, last_stamp = one(tx.db, query, tx.now_ns) or (0, 0)
    return id or 0, last_stamp or 0


def oldest(tx: Transaction) -> int:
    """Copies condemned with a lower backup than this may be deleted."""
    query = "SELECT min(id) FROM backups WHERE held_until_ns > ?"
    return value(tx.db, query, tx.now_ns) or LIVE
