"""The alarm for a database that has gone back in time. While it is on, nothing is deleted."""

from nvstore.protocol.extents import DeviceId, format_device_id
from nvstore_daemon.meta.db.database import value
from nvstore_daemon.meta.db.transaction import Transaction
from nvstore_daemon.meta.ops import leases

_SKIPPED_IDS = 1 << 32


def is_on(tx: Transaction) -> bool:
    return bool(value(tx.db, "SELECT alarm FROM cluster"))


def sound(tx: Transaction, witness: DeviceId) -> None:
    """Clients may still hold ids and cached facts from the time that the database has lost."""
    if is_on(tx):
        return
    for (lease,) in tx.db.all("SELECT id FROM leases"):
        leases.end(tx, lease, "outlived its metadata database")
    tx.db.run("UPDATE volumes SET next_inode = next_inode + ?", _SKIPPED_IDS)
    tx.db.run(
        "UPDATE cluster SET next_volume = next_volume + ?, alarm = ?",
        _SKIPPED_IDS,
        f"device {format_device_id(witness)} has seen a later state than the database,"
        " which may be old or empty; nothing will be deleted from any device",
    )
