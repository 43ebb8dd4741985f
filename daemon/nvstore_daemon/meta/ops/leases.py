"""Opening and ending leases.

Invariant: a lease ends in a transaction, never by a clock alone, and every request under it looks
for its row in its own (see `once`). A client that was stopped for minutes thus cannot wake and
commit over the work of whoever got its locks, or name copies that have since been collected.

The row goes at once. Locks, holds and outcomes may be too many for one transaction, so upkeep
deletes the rest. Until then they only make others wait.
"""

from collections.abc import Sequence

from nvstore.base.errors import AccessDenied, InvalidArgument, NotFound
from nvstore.base.text import printable
from nvstore.protocol.extents import LeaseId
from nvstore.protocol.leases import CloseLease, EndDeadMount, Granted, OpenLease, UpdateLease
from nvstore.protocol.request import Done
from nvstore.protocol.volumes import VolumeId, VolumeState
from nvstore_daemon.meta.db import attachments, delegations, holds, outcomes, volumes
from nvstore_daemon.meta.db import leases as lease_rows
from nvstore_daemon.meta.db.events import JobAdded, LeaseClosed, LeaseOpened
from nvstore_daemon.meta.db.leases import HEEDS_STAGING, LEASES, LeaseRow
from nvstore_daemon.meta.db.transaction import Transaction
from nvstore_daemon.meta.ops import locks, round_endings

_MAX_IO_TIMEOUT_S = 86400
_MARGIN_S = 10
"""A lease outlasts its client's I/O timeout by this much."""


def open_lease(tx: Transaction, request: OpenLease) -> Granted:
    if not 0 < request.io_timeout_s <= _MAX_IO_TIMEOUT_S:
        raise InvalidArgument("the I/O timeout must be more than 0 and at most a day")
    if request.replaces and lease_rows.was_evicted(tx.db, request.replaces):
        raise AccessDenied("an administrator evicted this client; mount or connect again")
    volume = _volume_for(tx, request)
    snapshot = 0
    if volume and request.snapshot:
        snapshot = volumes.require_snapshot(tx.db, volume, request.snapshot).generation
    if request.generation not in (0, snapshot):
        raise NotFound("the snapshot has been deleted")
    caches = HEEDS_STAGING if request.heeds_staging else 1
    lease = LeaseRow(
        id=LeaseId(tx.system.random_id()),
        volume=volume.id if volume else 0,
        snapshot=snapshot,
        caches=caches if request.caches and not snapshot else 0,
        term_ns=int((request.io_timeout_s + _MARGIN_S) * 1e9),
        watermark=0,
        keys_closed_below=0,
        host=printable(request.host[:255]),
        pid=request.pid,
        version=printable(request.version[:64]),
        mount=printable(request.mount[:4096]),
        opened_ns=tx.now_ns,
        block=volume.block if volume else 0,
        token=tx.token.id if tx.token else 0,
    )
    LEASES.save(tx.db, lease)
    tx.announce(LeaseOpened(lease))
    if volume is None:
        return Granted(lease.id, VolumeId(0), 0)
    shards = (volume.data_shards, volume.parity_shards)
    kinds = (bool(volume.block), volume.state == VolumeState.MIRROR)
    return Granted(lease.id, volume.id, volume.copies, snapshot, *shards, *kinds)


def _volume_for(tx: Transaction, request: OpenLease) -> volumes.VolumeRow | None:
    if not request.volume_id:
        return volumes.require(tx.db, request.volume) if request.volume else None
    if volume := volumes.if_not_deleted(tx.db, request.volume_id):
        return volume
    raise NotFound("the volume has been deleted")


def update_lease(tx: Transaction, request: UpdateLease) -> Done:
    if not tx.lease.snapshot:
        holds.remove(tx, request.closed)
        holds.add(tx, request.opened)
    elif tx.root in request.opened + request.closed:
        holds.keep_snapshot(tx, tx.root in request.opened)
    close_keys(tx, request.keys_closed_below)
    return Done()


def close_keys(tx: Transaction, below: int) -> None:
    if below > tx.lease.keys_closed_below:
        lease_rows.close_keys(tx.db, tx.lease.id, below)


def close_lease(tx: Transaction, request: CloseLease) -> Done:
    end(tx, tx.lease.id, "disconnected before the outcome")
    return Done()


def end_dead_mount(tx: Transaction, request: EndDeadMount) -> Done:
    own = tx.lease
    for lease in lease_rows.others_of_mount(tx.db, own):
        if own.token in (0, lease.token) and not tx.presence.is_connected(lease.id):
            end(tx, lease.id, "lost its mount")
    return Done()


def end(tx: Transaction, lease: LeaseId, fate_of_ranks: str) -> None:
    """Give up all that the lease holds. Its keys close, so nothing more commits under it."""
    round_endings.abort_rounds_of(tx, lease, fate_of_ranks)
    cleared = (
        locks.release_all(tx, lease),
        holds.release_some(tx.db, lease),
        outcomes.forget_some(tx.db, lease),
    )
    if not all(cleared):
        _leave_to_upkeep(tx, [lease], fate_of_ranks)
    delegations.delete(tx.db, lease)
    attachments.delete(tx.db, lease)
    lease_rows.delete(tx.db, lease)
    tx.announce(LeaseClosed(lease))


def end_soon(tx: Transaction, leases: Sequence[LeaseId], fate_of_ranks: str) -> None:
    """End as many as one transaction has room for. Upkeep ends the rest."""
    for count, lease in enumerate(leases):
        if tx.is_spent:
            _leave_to_upkeep(tx, leases[count:], fate_of_ranks)
            return
        end(tx, lease, fate_of_ranks)


def go_on_ending(tx: Transaction) -> bool:
    """A step of upkeep. Ending a lease again lets go of more of what it held."""
    left = lease_rows.some_ending(tx.db)
    for lease, fate in left:
        lease_rows.unmark_ending(tx.db, lease)
        end(tx, lease, fate)
        if tx.is_spent:
            break
    return bool(left)


def _leave_to_upkeep(tx: Transaction, leases: Sequence[LeaseId], fate: str) -> None:
    rows = [(lease, fate) for lease in leases]
    lease_rows.mark_ending(tx.db, rows)
    tx.announce(JobAdded())
