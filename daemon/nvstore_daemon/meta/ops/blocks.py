"""Block volumes: their one file, and their one writer.

A lease's id is never used again, so it serves as the writer's epoch: a takeover ends that lease,
and no change of its is ever applied after that.
"""

import stat
from typing import Any

from nvstore.base.checksum import BLOCK_BYTES
from nvstore.base.errors import (
    Busy,
    Error,
    InvalidArgument,
    NoSpace,
    NotPermitted,
    ReadOnly,
    TryAgain,
)
from nvstore.base.text import printable
from nvstore.base.units import format_size
from nvstore.protocol.blocks import (
    DISK_INODE,
    DISK_NAME,
    MAX_DISK_BYTES,
    Allocation,
    Attach,
    Attachment,
    Attachments,
    Detach,
    Discard,
    Discarded,
    GetAllocation,
    ListAttachments,
    ReplaceDisk,
    Span,
)
from nvstore.protocol.files import Attr, Commit, Create
from nvstore.protocol.mirrors import CHANGING
from nvstore.protocol.request import Done, Request
from nvstore.protocol.volumes import CreateSnapshot, VolumeState
from nvstore_daemon.meta.db import attachments, entries, inodes, mirrors, slices
from nvstore_daemon.meta.db.transaction import Transaction
from nvstore_daemon.meta.db.volumes import VolumeRow
from nvstore_daemon.meta.ops import leases

_STEP_SLICES = 4096
_FIRST_LOOK_SLICES = 16
_MAX_INODES = 4
"""The top, the disk, and two images. Each is within the volume's size, so it needs no quota."""


def create_disk(tx: Transaction, top: Attr) -> None:
    size_bytes = check_size(tx.volume.size_bytes)
    disk = inodes.create(tx, stat.S_IFREG | 0o600, top.uid, top.gid, size=size_bytes)
    entries.add(tx, top, DISK_NAME, disk)


def grow(tx: Transaction, volume: VolumeRow, size_bytes: int) -> None:
    if check_size(size_bytes) < volume.size_bytes:
        raise InvalidArgument(
            f"block volume '{volume.name}' is {format_size(volume.size_bytes)}, and cannot shrink"
        )
    tx.enter(volume)
    inodes.update(tx, inodes.require(tx, DISK_INODE), size=size_bytes, data_version=tx.stamp)


def size_in_snapshot(tx: Transaction, volume: VolumeRow, generation: int) -> int:
    tx.enter(volume, generation)
    return inodes.require(tx, DISK_INODE).size


def attach(tx: Transaction, request: Attach) -> Done:
    volume, lease = tx.volume, tx.lease
    require_block(volume)
    if volume.state == VolumeState.MIRROR and not lease.snapshot:
        if request.writable:
            raise ReadOnly(f"volume '{volume.name}' is a mirror; pass --read-only, or promote it")
        mirrors.pin(tx.db, lease.id, volume.id, tx.view[1])
        tx.recall(DISK_INODE)  # Its client may still cache what an earlier attachment saw.
    if request.writable:
        if lease.snapshot:
            raise ReadOnly("a snapshot is read-only; pass --read-only, or clone it")
        if holder := attachments.other_writer(tx.db, volume.id, lease.id):
            if not request.force:
                raise Busy(f"{_attached(volume, *holder[1:])}; detach it there, or pass --force")
            leases.end(tx, holder[0], "was taken over")
    attachments.save(
        tx.db, lease.id, int(request.writable), printable(request.place[:4096]), tx.now_ns
    )
    return Done()


def detach(tx: Transaction, request: Detach) -> Done:
    attachments.delete(tx.db, tx.lease.id)
    return Done()


def discard(tx: Transaction, request: Discard) -> Discarded:
    attr, start, end = _disk(tx, request), request.start, request.end
    found = slices.overlapping(tx, DISK_INODE, start, end, _STEP_SLICES)
    if not found:
        return Discarded(tx.facts(attr), attr.data_version, end)
    if len(found) >= _STEP_SLICES:
        end = min(end, found[-1].end)
    freed = slices.punch(tx, DISK_INODE, start, end)
    tx.volume.used_bytes -= freed
    changed = inodes.update(
        tx, attr, stored_bytes=attr.stored_bytes - freed, mtime_ns=tx.now_ns, data_version=tx.stamp
    )
    return Discarded(tx.facts(changed), attr.data_version, end)


def get_allocation(tx: Transaction, request: GetAllocation) -> Allocation:
    """It looks at few slices first, because clients ask for one span at a time."""
    _disk(tx, request)
    limit = max(1, request.limit)
    for most in (_FIRST_LOOK_SLICES, _FIRST_LOOK_SLICES**2, _STEP_SLICES):
        spans, complete = _spans(tx, request.start, request.end, most)
        if complete or len(spans) > limit:
            break
    return Allocation(tuple(spans[:limit]))


def _spans(tx: Transaction, position: int, end: int, most: int) -> tuple[list[Span], bool]:
    spans: list[Span] = []
    found = slices.overlapping(tx, DISK_INODE, position, end, most)
    for piece in found:
        if piece.offset > position:
            spans.append(Span(piece.offset - position, False))
            position = piece.offset
        earlier_bytes = spans.pop().length if spans and spans[-1].stored else 0
        spans.append(Span(earlier_bytes + min(piece.end, end) - position, True))
        position = piece.end
    if len(found) < most and position < end:
        spans.append(Span(end - position, False))
    return spans, len(found) < most


def _disk(tx: Transaction, asked: Discard | GetAllocation) -> Attr:
    require_block(tx.volume)
    attr = inodes.require(tx, DISK_INODE)
    if not 0 <= asked.start < asked.end <= attr.size:
        raise InvalidArgument("the range is empty, or goes past the end of the block volume")
    return attr


def require_block(volume: VolumeRow) -> None:
    if not volume.block:
        raise InvalidArgument(f"'{volume.name}' is not a block volume; create one with --block")


def list_attachments(tx: Transaction, request: ListAttachments) -> Attachments:
    is_connected = tx.presence.is_connected
    rows = attachments.listing(tx.db)
    found = (
        Attachment(volume, snapshot, bool(writable), host, pid, place, since, is_connected(lease))
        for volume, snapshot, writable, host, pid, place, since, lease in rows
    )
    return Attachments(tuple(found))


def require_detached(tx: Transaction, volume: VolumeRow, snapshot: int | None = None) -> None:
    """`snapshot` is a generation, 0 for the live volume, or None for all of them."""
    for lease, host, pid, place in attachments.holders(tx.db, volume.id, snapshot):
        if tx.presence.hung_up_at(lease) is None:
            raise Busy(f"{_attached(volume, host, pid, place)}; detach it first")


def check_change(tx: Transaction, request: Request[Any]) -> None:
    """Every request that writes passes here, if its lease is on a block volume."""
    if isinstance(request, (CreateSnapshot, *CHANGING)):
        return
    new_image = isinstance(request, Create) and not request.name
    if not (new_image or isinstance(request, Commit | Discard | ReplaceDisk)):
        raise NotPermitted("a block volume holds one file, whose bytes alone can be changed")
    if not attachments.is_writable(tx.db, tx.lease.id):
        raise Error(f"block volume '{tx.volume.name}' was taken over, or is not attached here")
    if new_image and tx.volume.inodes >= _MAX_INODES:
        raise TryAgain(f"the earlier images of block volume '{tx.volume.name}' are not yet freed")
    size_bytes = tx.volume.size_bytes
    for piece in request.slices if isinstance(request, Commit) else ():
        if not 0 <= piece.offset <= size_bytes - piece.length:
            raise NoSpace("the range goes past the end of the block volume")


def _attached(volume: VolumeRow, host: str, pid: int, place: str) -> str:
    return f"volume '{volume.name}' is attached on {host} (process {pid}{place and ', '}{place})"


def check_size(size_bytes: int) -> int:
    if not 0 < size_bytes <= MAX_DISK_BYTES or size_bytes % BLOCK_BYTES:
        most = format_size(MAX_DISK_BYTES)
        raise InvalidArgument(f"a block volume needs a size of whole 4 KiB blocks, up to {most}")
    return size_bytes
