"""What falls due with time: scheduled snapshots, and the end of volumes, tokens and records."""

import logging
import time

from nvstore.protocol.tenants import RevokeToken
from nvstore.protocol.volumes import DeleteVolume
from nvstore_daemon.meta.db import leases, rounds, volumes
from nvstore_daemon.meta.db import snapshots as snapshot_rows
from nvstore_daemon.meta.db import tokens as token_rows
from nvstore_daemon.meta.db.transaction import Transaction
from nvstore_daemon.meta.db.volumes import VolumeRow
from nvstore_daemon.meta.ops import snapshots, tokens
from nvstore_daemon.meta.ops import volumes as volume_ops

log = logging.getLogger(__name__)

ROUND_RECORD_NS = 7 * 86400 * 10**9

_STEP_SNAPSHOTS = 1024


def step(tx: Transaction) -> bool:
    """What a full transaction leaves is still due in the next."""
    for volume in volumes.some_purgeable(tx.db, tx.now_ns):
        volume_ops.purge(tx, volume)
    for volume in volumes.some_expired(tx.db, tx.now_ns):
        log.info("deleting volume '%s', which has expired", volume.name)
        volume_ops.delete(tx, DeleteVolume(volume.name))
        if tx.is_spent:
            return True
    for token in token_rows.some_void(tx.db, tx.now_ns):
        log.info("token %016x has expired, or its volume is gone", token.id)
        tokens.revoke(tx, RevokeToken(token.id))
        if tx.is_spent:
            return True
    for volume in volumes.with_schedule(tx.db):
        if _follow_schedule(tx, volume) and tx.is_spent:
            return True
    return rounds.forget_some(tx.db, tx.now_ns - ROUND_RECORD_NS)


def _follow_schedule(tx: Transaction, volume: VolumeRow) -> bool:
    """Return whether it changed anything.

    Retention removes only snapshots that the schedule took, and none that is in use.
    """
    newest = snapshot_rows.scheduled(tx.db, volume.id, 1, 0)
    name = time.strftime("auto-%Y%m%d-%H%M%S", time.gmtime(tx.now_ns // 10**9))
    due = not newest or abs(tx.now_ns - newest[0].created_ns) >= volume.snapshot_every_ns
    if (
        changed := due
        and snapshots.can_take(tx, volume)
        and not volumes.find_snapshot(tx.db, volume, name)
    ):
        snapshots.take(tx, volume, name, scheduled=True)
    keep = volume.snapshot_keep
    for old in snapshot_rows.scheduled(tx.db, volume.id, _STEP_SNAPSHOTS, keep) if keep else []:
        # Connected or not: after an outage, its readers may not be back yet.
        read = leases.any_on_snapshot(tx.db, old.volume, old.generation)
        if not read and not snapshots.in_use(tx, old):
            snapshots.drop(tx, volume, old)
            changed = True
        if changed and tx.is_spent:
            break
    return changed
