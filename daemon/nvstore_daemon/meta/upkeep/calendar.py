"""What falls due with time: scheduled snapshots, deleted volumes and old round records."""

import time

from nvstore_daemon.meta.db import volumes
from nvstore_daemon.meta.db.leases import LEASES
from nvstore_daemon.meta.db.transaction import Transaction
from nvstore_daemon.meta.db.volumes import SNAPSHOTS, VOLUMES, Volume
from nvstore_daemon.meta.ops import snapshots
from nvstore_daemon.meta.ops import volumes as volume_ops

ROUND_RECORD_NS = 7 * 86400 * 10**9


def step(tx: Transaction) -> bool:
    for volume in VOLUMES.select(tx.db, "state = 'deleted' AND purge_at_ns <= ?", tx.now_ns):
        volume_ops.purge(tx, volume)
    for volume in VOLUMES.select(tx.db, "state = 'ready' AND snapshot_every_ns > 0"):
        _follow_schedule(tx, volume)
    old = tx.db.all(
        "SELECT volume, id FROM rounds WHERE ended_ns > 0 AND ended_ns < ? LIMIT 1",
        tx.now_ns - ROUND_RECORD_NS,
    )
    tx.db.run_many("DELETE FROM ranks WHERE volume = ? AND round = ?", old)
    tx.db.run_many("DELETE FROM rounds WHERE volume = ? AND id = ?", old)
    return bool(old)


def _follow_schedule(tx: Transaction, volume: Volume) -> None:
    """Retention removes only snapshots that the schedule took, and none that is in use."""
    where = "volume = ? AND scheduled = 1 ORDER BY generation DESC"
    taken = SNAPSHOTS.select(tx.db, where, volume.id)
    name = time.strftime("auto-%Y%m%d-%H%M%S", time.gmtime(tx.now_ns // 10**9))
    due = not taken or abs(tx.now_ns - taken[0].created_ns) >= volume.snapshot_every_ns
    if due and not volumes.find_snapshot(tx.db, volume, name):
        taken.insert(0, snapshots.take(tx, volume, name, scheduled=True))
    for old in taken[volume.snapshot_keep :] if volume.snapshot_keep else []:
        # Connected or not: after an outage, its readers may not be back yet.
        read = LEASES.find(tx.db, "volume = ? AND snapshot = ?", old.volume, old.generation)
        if not read and not snapshots.in_use(tx, old):
            snapshots.drop(tx, volume, old)
