"""Snapshots, and the clones and restores that start from them."""

from nvstore.base.errors import AlreadyExists, Busy
from nvstore.protocol.limits import check_label
from nvstore.protocol.request import Done
from nvstore.protocol.volumes import (
    CloneVolume,
    CreateSnapshot,
    DeleteSnapshot,
    ListSnapshots,
    RestoreSnapshot,
    SnapshotInfo,
    Snapshots,
    VolumeInfo,
    VolumeState,
)
from nvstore_daemon.meta.db import holds, jobs, leases, mirrors, snapshots, volumes
from nvstore_daemon.meta.db.events import VolumeReplaced
from nvstore_daemon.meta.db.transaction import Transaction
from nvstore_daemon.meta.db.volumes import SNAPSHOTS, VOLUMES, Job, JobKind, Snapshot, VolumeRow
from nvstore_daemon.meta.ops import blocks, round_endings
from nvstore_daemon.meta.ops import volumes as volume_ops


def create(tx: Transaction, request: CreateSnapshot) -> SnapshotInfo:
    volume = volume_ops.require_ready(volumes.require(tx.db, request.volume), VolumeState.MIRROR)
    if not can_take(tx, volume):
        raise Busy(f"a pass into mirror '{volume.name}' is unfinished; try again when it is done")
    if volumes.find_snapshot(tx.db, volume, check_label("snapshot", request.name)):
        raise AlreadyExists(f"snapshot '{volume.name}@{request.name}' already exists")
    tx.require_no_delegations(volume.id)
    return _describe(volume, take(tx, volume, request.name, scheduled=False))


def can_take(tx: Transaction, volume: VolumeRow) -> bool:
    return volume.state != VolumeState.MIRROR or mirrors.is_whole(tx.db, volume.id)


def take(tx: Transaction, volume: VolumeRow, name: str, scheduled: bool) -> Snapshot:
    snapshot = Snapshot(
        volume.id,
        volume.generation,
        name,
        tx.now_ns,
        volume.used_bytes,
        volume.inodes,
        int(scheduled),
    )
    SNAPSHOTS.save(tx.db, snapshot)
    volume.frozen, volume.generation = volume.generation, volume.generation + 1
    VOLUMES.save(tx.db, volume)
    return snapshot


def list_snapshots(tx: Transaction, request: ListSnapshots) -> Snapshots:
    volume = volumes.require(tx.db, request.volume)
    found = snapshots.of_volume(tx.db, volume.id)
    return Snapshots(tuple(_describe(volume, snapshot) for snapshot in found))


def delete(tx: Transaction, request: DeleteSnapshot) -> Done:
    volume = volumes.require(tx.db, request.volume)
    snapshot = volumes.require_snapshot(tx.db, volume, request.name)
    blocks.require_detached(tx, volume, snapshot.generation)
    if use := in_use(tx, snapshot):
        raise Busy(f"snapshot '{volume.name}@{snapshot.name}' is {use}")
    drop(tx, volume, snapshot)
    return Done()


def in_use(tx: Transaction, snapshot: Snapshot) -> str:
    key = (snapshot.volume, snapshot.generation)
    if (mirror := mirrors.find(tx.db, snapshot.volume)) and mirror.shown == snapshot.generation:
        return "what the mirror shows"
    if mirrors.is_pinned(tx.db, *key):
        return "attached through its mirror; detach it first"
    if jobs.any_reading(tx.db, key):
        return "being cloned or restored; try again when that is done"
    if mounted := volume_ops.first_connected(tx, leases.mounts_of_snapshot(tx.db, *key)):
        return f"mounted on {mounted.host}; unmount it first"
    if keeper := holds.keeper_of_snapshot(tx, *key):
        return f"held open by process {keeper.pid} on {keeper.host}; let that end first"
    return ""


def drop(tx: Transaction, volume: VolumeRow, snapshot: Snapshot) -> None:
    snapshots.delete(tx.db, volume.id, snapshot.generation)
    mirrors.unmark(tx.db, volume.id, snapshot.generation)
    mirrors.forget_pins(tx.db, volume.id, snapshot.generation)
    volume.frozen = snapshots.newest_generation(tx.db, volume.id)
    VOLUMES.save(tx.db, volume)
    volume_ops.start_job(tx, Job(volume.id, JobKind.SWEEP))


def restore(tx: Transaction, request: RestoreSnapshot) -> Done:
    volume = volume_ops.require_ready(volumes.require(tx.db, request.volume))
    snapshot = volumes.require_snapshot(tx.db, volume, request.name)
    tx.require_no_delegations(volume.id)
    if volume.block:
        blocks.require_detached(tx, volume, 0)
        volume.size_bytes = blocks.size_in_snapshot(tx, volume, snapshot.generation)
    tx.enter(volume)
    round_endings.abort_all(tx, f"the volume was restored to snapshot '{snapshot.name}'")
    volume.state = VolumeState.RESTORING
    volume.used_bytes, volume.inodes = snapshot.used_bytes, snapshot.inodes
    VOLUMES.save(tx.db, volume)
    volume_ops.start_job(tx, Job(volume.id, JobKind.RESTORE, volume.id, snapshot.generation))
    tx.announce(VolumeReplaced(volume.id))
    return Done()


def clone(tx: Transaction, request: CloneVolume) -> VolumeInfo:
    source = volumes.require(tx.db, request.name)
    snapshot = volumes.require_snapshot(tx.db, source, request.snapshot)
    block, size_bytes = bool(source.block), source.size_bytes
    if block:
        size_bytes = blocks.size_in_snapshot(tx, source, snapshot.generation)
    volume = volume_ops.new_volume(tx, request.new_name, source.layout, size_bytes, block)
    volume.state, volume.next_inode = VolumeState.CLONING, source.next_inode
    volume.used_bytes, volume.inodes = snapshot.used_bytes, snapshot.inodes
    VOLUMES.save(tx.db, volume)
    volume_ops.start_job(tx, Job(volume.id, JobKind.CLONE, source.id, snapshot.generation))
    return volume_ops.describe(tx, volume)


def _describe(volume: VolumeRow, snapshot: Snapshot) -> SnapshotInfo:
    return SnapshotInfo(
        volume.name,
        snapshot.name,
        snapshot.created_ns,
        snapshot.used_bytes,
        bool(snapshot.scheduled),
    )
