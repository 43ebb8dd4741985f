"""Published checkpoints: listing, pinning, replacing, deleting and retention."""

import stat

from nvstore.base.errors import AlreadyExists, NotFound, NotPermitted
from nvstore.base.text import quoted
from nvstore.protocol import acls
from nvstore.protocol.checkpoints import (
    CheckpointReport,
    Checkpoints,
    DeleteCheckpoint,
    ListCheckpoints,
    PinCheckpoint,
    RankRecord,
    RoundRecord,
    ShowCheckpoint,
    Terms,
)
from nvstore.protocol.files import Attr, Facts
from nvstore.protocol.limits import MAX_PAGE_ENTRIES
from nvstore.protocol.request import Done
from nvstore_daemon.meta.db import checkpoints, entries, inodes, modes, rounds
from nvstore_daemon.meta.db import ranks as rank_rows
from nvstore_daemon.meta.db.checkpoints import CheckpointRecord, Phase
from nvstore_daemon.meta.db.transaction import Transaction
from nvstore_daemon.meta.ops import coordinated, series


def list_checkpoints(tx: Transaction, request: ListCheckpoints) -> Checkpoints:
    inodes.require_directory(tx, request.parent)
    limit = max(1, min(request.limit, MAX_PAGE_ENTRIES))
    found = checkpoints.newest_first(tx, request.parent, request.before, limit + 1)
    return Checkpoints(tuple(one.info() for one in found[:limit]), len(found) > limit)


def show(tx: Transaction, request: ShowCheckpoint) -> CheckpointReport:
    published = _find_published(tx, request.parent, request.name)
    current = rounds.newest_or(
        tx.db, tx.volume.id, request.parent, request.name, published.inode if published else 0
    )
    record = None
    if current and not tx.lease.snapshot:
        rows = rank_rows.records(tx.db, current)
        ranks = tuple(RankRecord(*row) for row in rows)
        record = RoundRecord(
            current.outcome(), current.agreed, current.opened_ns, current.ended_ns, ranks
        )
        if record.terms.coordinated:
            record = coordinated.with_roster(tx, record)
    if not published and not record:
        raise _not_a_checkpoint(request.name)
    return CheckpointReport(published.info() if published else None, record, tx.now_ns)


def pin(tx: Transaction, request: PinCheckpoint) -> Done:
    checkpoint = _require_published(tx, request.parent, request.name)
    checkpoint.pinned = int(request.pinned)
    checkpoints.save(tx, checkpoint)
    return Done()


def delete(tx: Transaction, request: DeleteCheckpoint) -> Facts:
    checkpoint = _require_published(tx, request.parent, request.name)
    checkpoints.require_unpinned(checkpoint)
    parent, top = inodes.require(tx, request.parent), inodes.require(tx, checkpoint.inode)
    _require_removable(tx, parent, top, request.uid)
    retire(tx, parent, request.name, top)
    return tx.facts()


def displaced_by(
    tx: Transaction, parent: Attr, name: bytes, overwrite: bool, uid: int
) -> Attr | None:
    """Return what publishing under this name would replace, or raise if it must stay."""
    found = entries.find(tx, parent.inode, name)
    if found is None:
        return None
    checkpoint = checkpoints.topped_by(tx, found)
    if checkpoint or not found.is_directory or found.size:
        if found.round != found.inode:
            raise AlreadyExists(
                f"{quoted(name)} exists and is not a checkpoint; remove it or choose another name"
            )
        if not overwrite and not (checkpoint and checkpoint.phase == Phase.EXPIRED):
            raise AlreadyExists(f"checkpoint {quoted(name)} exists; pass overwrite to replace it")
    if checkpoint:
        checkpoints.require_unpinned(checkpoint)
    _require_removable(tx, parent, found, uid)
    return found


def retire(tx: Transaction, parent: Attr, name: bytes, top: Attr) -> None:
    entries.remove(tx, parent, name, top)
    _abandon(tx, top)


def discard_staging(tx: Transaction, round_id: int) -> None:
    """The holder may be the dead mount for which the round ends. Its later changes are refused."""
    heeded, tx.heeds_delegations = tx.heeds_delegations, False
    _abandon(tx, inodes.require(tx, round_id))
    tx.heeds_delegations = heeded


def expire(tx: Transaction, parent: Attr, name: bytes, terms: Terms, uid: int) -> bool:
    """Unlist the checkpoints that retention does not keep. Return whether there were any."""
    if not terms.keep:
        return False
    expired = False
    for old in list(series.newest_first(tx, parent.inode, name, terms))[terms.keep :]:
        spared = old.pinned or (terms.keep_every and old.number % terms.keep_every == 0)
        if not spared and _may_remove(tx, parent, inodes.require(tx, old.inode), uid):
            old.phase, expired = Phase.EXPIRED, True
            checkpoints.save(tx, old)
            tx.recall_from_all(old.inode)  # Mounts answer with its files that they have open.
    return expired


def retire_expired(tx: Transaction) -> None:
    """Remove the expired checkpoints of this volume that nobody is reading."""
    for old in checkpoints.unheld_expired(tx):
        if tx.ask_back(old.parent, old.inode):
            continue
        parent = inodes.find(tx, old.parent)  # If it is being freed, this goes with it.
        if parent and parent.links and not tx.presence.may_have_open(tx.volume.id, old.inode):
            retire(tx, parent, old.name, inodes.require(tx, old.inode))


def _abandon(tx: Transaction, top: Attr) -> None:
    if checkpoint := checkpoints.topped_by(tx, top):
        checkpoint.phase = Phase.RETIRED
        checkpoints.save(tx, checkpoint)
    inodes.drop_link(tx, top)


def _may_remove(tx: Transaction, parent: Attr, top: Attr, uid: int) -> bool:
    """As `rm -r` by this user would. Only a token tells its groups, so others may be in any."""
    writable = any(acls.allows(top, uid, groups, modes.WRITE) for groups in ((), range(1 << 32)))
    shared = writable and not parent.mode & stat.S_ISVTX
    return uid in (0, top.uid) or (shared and modes.allow(tx, top, modes.WRITE))


def _require_removable(tx: Transaction, parent: Attr, top: Attr, uid: int) -> None:
    if not _may_remove(tx, parent, top, uid):
        raise NotPermitted(f"the checkpoint belongs to user {top.uid}, who alone can remove it")


def _find_published(tx: Transaction, parent: int, name: bytes) -> CheckpointRecord | None:
    top = entries.find(tx, parent, name)
    checkpoint = checkpoints.topped_by(tx, top) if top else None
    return checkpoint if checkpoint and checkpoint.phase == Phase.PUBLISHED else None


def _require_published(tx: Transaction, parent: int, name: bytes) -> CheckpointRecord:
    if checkpoint := _find_published(tx, parent, name):
        return checkpoint
    raise _not_a_checkpoint(name)


def _not_a_checkpoint(name: bytes) -> NotFound:
    return NotFound(f"{quoted(name)} is not a published checkpoint; see `nvstore checkpoint list`")
