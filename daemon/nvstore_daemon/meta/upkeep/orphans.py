"""Freeing inodes that have lost their last name, and the trees below them."""

from nvstore.protocol.files import Attr
from nvstore.protocol.limits import MAX_FILE_BYTES
from nvstore_daemon.meta.db import entries, inodes, slices
from nvstore_daemon.meta.db.transaction import Transaction
from nvstore_daemon.meta.db.versioned import CHECKPOINTS, ENTRIES, INODES, ORPHANS, XATTRS
from nvstore_daemon.meta.db.volumes import VOLUMES
from nvstore_daemon.meta.ops import catalog, holds

GRACE_NS = 2 * 10**9
"""Clients report an open file within the renewal interval; until then it must not go."""

_STEP_ROWS = 512
_WITH_WORK = (
    "state = 'ready' AND (EXISTS (SELECT 1 FROM orphans WHERE volume = volumes.id)"
    " OR EXISTS (SELECT 1 FROM checkpoints WHERE volume = volumes.id AND phase = 'expired'))"
)
_DUE = f"abs(? - since_ns) > {GRACE_NS} AND {holds.UNHELD.format(row='orphans')} LIMIT ?"


def step(tx: Transaction) -> bool:
    rows_left = _STEP_ROWS
    for volume in VOLUMES.select(tx.db, _WITH_WORK):
        tx.enter(volume)
        catalog.retire_expired(tx)
        for inode, since_ns in ORPHANS.select(tx, _DUE, tx.now_ns, 8 * _STEP_ROWS):
            if not tx.presence.may_have_open(volume.id, inode):
                rows_left -= _free(tx, inode, since_ns, rows_left)
            if rows_left <= 0:
                return True
    return rows_left < _STEP_ROWS


def _free(tx: Transaction, inode: int, since_ns: int, limit: int) -> int:
    """Free up to `limit` rows of an orphan, and return how many.

    The inode goes first, so that nobody reads a file that has lost some of its slices.
    """
    attr = inodes.find(tx, inode)
    if attr is not None:
        _delete(tx, attr)
    children = entries.page(tx, inode, b"", limit)
    for entry in children:
        ENTRIES.delete(tx, ENTRIES.by_key, inode, entry.name)
        inodes.drop_link(tx, inodes.require(tx, entry.inode), since_ns)
    if found := slices.overlapping(tx, inode, 0, MAX_FILE_BYTES, limit):
        slices.punch(tx, inode, 0, found[-1].end)
    count = len(children) + len(found)
    if count < limit:
        ORPHANS.delete(tx, "inode = ?", inode)
        CHECKPOINTS.delete(tx, "inode = ?", inode)
    return count + 1


def _delete(tx: Transaction, attr: Attr) -> None:
    INODES.delete(tx, "inode = ?", attr.inode)
    if attr.xattrs:
        XATTRS.delete(tx, "inode = ?", attr.inode)
    tx.changed_attrs.pop(attr.inode, None)
    tx.volume.inodes -= 1
    tx.volume.used_bytes -= attr.stored_bytes
    tx.recall(attr.inode)
