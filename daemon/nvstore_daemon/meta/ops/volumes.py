"""Creating, changing and deleting volumes."""

import stat
from collections.abc import Iterable

from nvstore.base.errors import AlreadyExists, Busy, InvalidArgument, NotFound
from nvstore.base.text import quoted
from nvstore.base.units import format_size
from nvstore.protocol.layout import Layout
from nvstore.protocol.limits import ROOT_INODE, check_label
from nvstore.protocol.request import Done
from nvstore.protocol.volumes import (
    CreateVolume,
    DeleteVolume,
    GetVolume,
    ListVolumes,
    UndeleteVolume,
    UpdateVolume,
    VolumeId,
    VolumeInfo,
    Volumes,
    VolumeState,
)
from nvstore_daemon.meta.db import cluster, conversions, inodes, mirrors, snapshots, volumes
from nvstore_daemon.meta.db import leases as lease_rows
from nvstore_daemon.meta.db.events import JobAdded, LimitsChanged, VolumeReplaced
from nvstore_daemon.meta.db.leases import LeaseRow
from nvstore_daemon.meta.db.transaction import Transaction
from nvstore_daemon.meta.db.volumes import JOBS, VOLUMES, Job, JobKind, VolumeRow
from nvstore_daemon.meta.ops import attributes, blocks, reservations, round_endings
from nvstore_daemon.meta.ops import conversions as converting

_MAX_SECONDS = 100 * 365 * 86400
_LEAST_BYTES_PER_S = 1 << 20
_LEAST_OPERATIONS_PER_S = 10


def create(tx: Transaction, request: CreateVolume) -> VolumeInfo:
    layout = Layout.checked(request.copies, request.data_shards, request.parity_shards)
    attributes.check_ids(request.uid, request.gid)
    volume = new_volume(tx, request.name, layout, request.size_bytes, request.block)
    volume.expires_ns = _expiry(tx, request.expires_s)
    converting.require_nodes(tx, layout)
    VOLUMES.save(tx.db, volume)
    tx.enter(volume)
    top = inodes.create(tx, stat.S_IFDIR | 0o755, request.uid, request.gid, parent=ROOT_INODE)
    if volume.block:
        blocks.create_disk(tx, top)
    return describe(tx, volume)


def new_volume(
    tx: Transaction, name: str, layout: Layout, size_bytes: int, block: bool
) -> VolumeRow:
    _require_free(tx, name)
    _check_size(size_bytes, 0)
    next_id = cluster.next_volume(tx.db)
    cluster.pass_volume_id(tx.db)
    return VolumeRow(
        id=VolumeId(next_id),
        name=name,
        state=VolumeState.READY,
        copies=layout.copies,
        size_bytes=size_bytes,
        used_bytes=0,
        inodes=0,
        created_ns=tx.now_ns,
        data_shards=layout.data_shards,
        parity_shards=layout.parity_shards,
        block=int(block),
    )


def list_volumes(tx: Transaction, request: ListVolumes) -> Volumes:
    found = volumes.listing(tx.db, request.deleted)
    return Volumes(tuple(describe(tx, volume) for volume in found))


def get(tx: Transaction, request: GetVolume) -> VolumeInfo:
    return describe(tx, volumes.require(tx.db, request.name) if request.name else tx.volume)


def update(tx: Transaction, request: UpdateVolume) -> VolumeInfo:
    volume = volumes.require(tx.db, request.name)
    if request.size_bytes is not None:
        if volume.block:
            blocks.grow(tx, require_ready(volume), request.size_bytes)
        _check_size(request.size_bytes, volume.used_bytes)
        volume.size_bytes = request.size_bytes
    if request.new_name not in (None, volume.name):
        volume.name = _require_free(tx, request.new_name or "")
    if (every_s := request.snapshot_every_s) is not None:
        if every_s and not 1 <= every_s <= _MAX_SECONDS:
            raise InvalidArgument("scheduled snapshots must be at least a second apart")
        volume.snapshot_every_ns = int(every_s * 1e9)
    if request.snapshot_keep is not None:
        if request.snapshot_keep < 0:
            raise InvalidArgument("the number of snapshots to keep cannot be negative")
        volume.snapshot_keep = request.snapshot_keep
    _update_shares(tx, volume, request)
    if asked := request.layout:
        layout = Layout.checked(asked.copies, asked.data_shards, asked.parity_shards)
        if layout != volume.layout:
            converting.begin(tx, volume, layout)
    VOLUMES.save(tx.db, volume)
    return describe(tx, volume)


def _update_shares(tx: Transaction, volume: VolumeRow, request: UpdateVolume) -> None:
    if (max_inodes := request.max_inodes) is not None:
        if max_inodes and max_inodes < volume.inodes:
            raise InvalidArgument(
                f"the volume has {volume.inodes} inodes already; delete files first"
            )
        volume.max_inodes = max_inodes
    if request.reserved_bytes is not None:
        _check_size(request.reserved_bytes, 0)
        reservations.check_reservation(tx, volume, request.reserved_bytes)
        volume.reserved_bytes = request.reserved_bytes
    if request.bytes_per_s is not None:
        if request.bytes_per_s and request.bytes_per_s < _LEAST_BYTES_PER_S:
            raise InvalidArgument(f"a limit must be {format_size(_LEAST_BYTES_PER_S)}/s or more")
        volume.bytes_per_s = request.bytes_per_s
    if request.operations_per_s is not None:
        if request.operations_per_s and request.operations_per_s < _LEAST_OPERATIONS_PER_S:
            raise InvalidArgument(f"a limit must be {_LEAST_OPERATIONS_PER_S} operations/s or more")
        volume.operations_per_s = request.operations_per_s
    if request.expires_s is not None:
        volume.expires_ns = _expiry(tx, request.expires_s)
    tx.announce(LimitsChanged(volume.id, volume.bytes_per_s, volume.operations_per_s))


def _expiry(tx: Transaction, expires_s: float) -> int:
    if not 0 <= expires_s <= _MAX_SECONDS:
        raise InvalidArgument("the time until a volume expires must be from 0 to 100 years")
    return tx.now_ns + int(expires_s * 1e9) if expires_s else 0


def delete(tx: Transaction, request: DeleteVolume) -> Done:
    if not 0 <= request.undelete_s <= _MAX_SECONDS:
        raise InvalidArgument("the time to keep a deleted volume must be from 0 to 100 years")
    live = volumes.find(tx.db, request.name)
    earlier = [] if live or request.undelete_s else _deleted(tx, request.name)
    for volume in earlier or [volumes.require(tx.db, request.name)]:
        require_ready(volume, VolumeState.DELETED, VolumeState.MIRROR)
        blocks.require_detached(tx, volume)
        if mounted := first_connected(tx, lease_rows.mounts_of(tx.db, volume.id)):
            raise Busy(f"volume '{volume.name}' is mounted on {mounted.host}; unmount it first")
        tx.enter(volume)
        round_endings.abort_all(tx, "the volume was deleted")
        volume.state = VolumeState.DELETED
        volume.purge_at_ns = tx.now_ns + int(request.undelete_s * 1e9)
        VOLUMES.save(tx.db, volume)
        tx.announce(VolumeReplaced(volume.id))
        if not request.undelete_s:
            purge(tx, volume)
    return Done()


def purge(tx: Transaction, volume: VolumeRow) -> None:
    volume.state = VolumeState.PURGING
    VOLUMES.save(tx.db, volume)
    converting.let_go(tx, volume.id)
    start_job(tx, Job(volume.id, JobKind.PURGE))


def undelete(tx: Transaction, request: UndeleteVolume) -> VolumeInfo:
    deleted = _deleted(tx, request.name)
    if not deleted:
        raise NotFound(f"no volume {quoted(request.name)} was deleted recently enough to undelete")
    if volumes.find(tx.db, request.name):
        raise AlreadyExists(f"a newer volume is named '{request.name}'; rename it first")
    volume = deleted[0]
    volume.state = VolumeState.MIRROR if mirrors.find(tx.db, volume.id) else VolumeState.READY
    volume.purge_at_ns = volume.expires_ns = 0
    VOLUMES.save(tx.db, volume)
    return describe(tx, volume)


def describe(tx: Transaction, volume: VolumeRow) -> VolumeInfo:
    conversion = conversions.find(tx.db, volume.id)
    return VolumeInfo(
        volume.id,
        volume.name,
        volume.state,
        volume.copies,
        volume.size_bytes,
        volume.used_bytes,
        volume.inodes,
        volume.created_ns,
        snapshots.count(tx.db, volume.id),
        volume.snapshot_every_ns / 1e9,
        volume.snapshot_keep,
        volume.purge_at_ns,
        volume.data_shards,
        volume.parity_shards,
        bool(volume.block),
        volume.max_inodes,
        volume.reserved_bytes,
        volume.bytes_per_s,
        volume.operations_per_s,
        volume.expires_ns,
        converting.share_done(conversion, volume) if conversion else None,
    )


def require_ready(volume: VolumeRow, *also: VolumeState) -> VolumeRow:
    if volume.state not in (VolumeState.READY, *also):
        if volume.state == VolumeState.MIRROR:
            raise mirrors.refusal(volume)
        raise Busy(f"volume '{volume.name}' is {volume.state}; try again when that is done")
    return volume


def first_connected(tx: Transaction, leases: Iterable[LeaseRow]) -> LeaseRow | None:
    return next((lease for lease in leases if tx.presence.is_connected(lease.id)), None)


def start_job(tx: Transaction, job: Job) -> None:
    JOBS.save(tx.db, job)
    if job.kind == JobKind.CLONE:
        converting.inherit(tx, job.volume, job.source)
    tx.announce(JobAdded())


def _deleted(tx: Transaction, name: str) -> list[VolumeRow]:
    return volumes.deleted(tx.db, check_label("volume", name))


def _require_free(tx: Transaction, name: str) -> str:
    if volumes.find(tx.db, check_label("volume", name)):
        raise AlreadyExists(f"volume '{name}' already exists; choose another name")
    return name


def _check_size(size_bytes: int, used_bytes: int) -> None:
    if size_bytes < 0:
        raise InvalidArgument("a size cannot be negative")
    if 0 < size_bytes < used_bytes:
        raise InvalidArgument(
            f"the volume holds {format_size(used_bytes)}, more than {format_size(size_bytes)};"
            " delete files first"
        )
