"""Block volumes: their one file, and their one writer.

A lease's id is never used again, so it serves as the writer's epoch: once its row here is gone,
no change of its is ever applied.
"""

import stat
from typing import Any

from nvstore.base.checksum import BLOCK_BYTES
from nvstore.base.errors import Busy, Error, InvalidArgument, NoSpace, NotPermitted, ReadOnly
from nvstore.base.text import printable
from nvstore.base.units import format_size
from nvstore.protocol.blocks import (
    DISK_INODE,
    DISK_NAME,
    MAX_DISK_BYTES,
    Attach,
    Attachment,
    Attachments,
    ListAttachments,
)
from nvstore.protocol.files import Allocate, Attr, Commit
from nvstore.protocol.leases import EndDeadMount
from nvstore.protocol.request import Done, Request
from nvstore.protocol.volumes import CreateSnapshot
from nvstore_daemon.meta.db import entries, inodes
from nvstore_daemon.meta.db.database import one, value
from nvstore_daemon.meta.db.transaction import Transaction
from nvstore_daemon.meta.db.volumes import Volume

_HOLDERS = "SELECT id, host, pid, place FROM attachments JOIN leases ON id = lease WHERE"


def create_disk(tx: Transaction, top: Attr) -> None:
    size_bytes = _check_size(tx.volume.size_bytes)
    disk = inodes.create(tx, stat.S_IFREG | 0o600, top.uid, top.gid, size=size_bytes)
    entries.add(tx, top, DISK_NAME, disk)


def grow(tx: Transaction, volume: Volume, size_bytes: int) -> None:
    if _check_size(size_bytes) < volume.size_bytes:
        raise InvalidArgument(
            f"block volume '{volume.name}' is {format_size(volume.size_bytes)}, and cannot shrink"
        )
    tx.enter(volume)
    inodes.update(tx, inodes.require(tx, DISK_INODE), size=size_bytes, data_version=tx.stamp)


def size_in_snapshot(tx: Transaction, volume: Volume, generation: int) -> int:
    tx.enter(volume, generation)
    return inodes.require(tx, DISK_INODE).size


def attach(tx: Transaction, request: Attach) -> Done:
    volume, lease = tx.volume, tx.lease
    if not volume.block:
        raise InvalidArgument(f"'{volume.name}' is not a block volume; create one with --block")
    if request.writable:
        if lease.snapshot:
            raise ReadOnly("a snapshot is read-only; pass --read-only, or clone it")
        where = "leases.volume = ? AND writable = 1 AND id <> ?"
        if holder := one(tx.db, f"{_HOLDERS} {where}", volume.id, lease.id):
            if not request.force:
                raise Busy(f"{_attached(volume, *holder[1:])}; detach it there, or pass --force")
            tx.db.run("DELETE FROM attachments WHERE lease = ?", holder[0])
    tx.db.run("DELETE FROM attachments WHERE lease = ?", lease.id)
    row = (lease.id, int(request.writable), printable(request.place[:4096]), tx.now_ns)
    tx.db.run("INSERT INTO attachments VALUES (?, ?, ?, ?)", *row)
    return Done()


def list_attachments(tx: Transaction, request: ListAttachments) -> Attachments:
    rows = tx.db.all(
        "SELECT volumes.name, coalesce(snapshots.name, ''), writable, host, pid, place, since_ns"
        " FROM attachments JOIN leases ON leases.id = lease"
        " JOIN volumes ON volumes.id = leases.volume LEFT JOIN snapshots"
        " ON snapshots.volume = leases.volume AND snapshots.generation = leases.snapshot"
        " ORDER BY 1, 2, since_ns"
    )
    return Attachments(tuple(Attachment(row[0], row[1], bool(row[2]), *row[3:]) for row in rows))


def require_detached(tx: Transaction, volume: Volume, snapshot: int | None = None) -> None:
    """`snapshot` is a generation, 0 for the live volume, or None for all of them."""
    where = "leases.volume = ? AND snapshot = coalesce(?, snapshot)"
    for lease, *holder in tx.db.all(f"{_HOLDERS} {where}", volume.id, snapshot):
        if not tx.presence.has_hung_up(lease):
            raise Busy(f"{_attached(volume, *holder)}; detach it first")


def check_change(tx: Transaction, request: Request[Any]) -> None:
    """Every request that writes passes here, if its lease is on a block volume."""
    if isinstance(request, EndDeadMount | CreateSnapshot):
        return
    if not isinstance(request, Commit | Allocate):
        raise NotPermitted("a block volume holds one file, whose bytes alone can be changed")
    if not value(tx.db, "SELECT writable FROM attachments WHERE lease = ?", tx.lease.id):
        raise Error(f"block volume '{tx.volume.name}' was taken over, or is not attached here")
    if isinstance(request, Commit):
        ranges = [(piece.offset, piece.end) for piece in request.slices]
    else:
        ranges = [(request.offset, request.offset + request.length)]
    if any(start < 0 or end > tx.volume.size_bytes for start, end in ranges):
        raise NoSpace("the range goes past the end of the block volume")


def _attached(volume: Volume, host: str, pid: int, place: str) -> str:
    return f"volume '{volume.name}' is attached on {host} (process {pid}{place and ', '}{place})"


def _check_size(size_bytes: int) -> int:
    if not 0 < size_bytes <= MAX_DISK_BYTES or size_bytes % BLOCK_BYTES:
        most = format_size(MAX_DISK_BYTES)
        raise InvalidArgument(f"a block volume needs a size of whole 4 KiB blocks, up to {most}")
    return size_bytes
