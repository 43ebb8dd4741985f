"""A mirror's life: following a source, beginning and publishing passes, and promotion.

                    BeginPass        ApplyPage ...       PublishPass
    live rows:  base ─────────▶ part base, part target ─▶ target, which is now the base
    readers:    shown                  shown                      target

A pass stores its position with each page, so it goes on after any crash. If its target is gone
from the source, a job rewinds the live rows to the base, as a restore would, unseen by readers.

Invariant: `shown` is a snapshot that the source once had, or one that both had when the mirror was
made. Only `MakeMirror`, which takes the cluster key, and a pass from that very snapshot replace it.
"""

from dataclasses import replace

from nvstore.base.errors import (
    AlreadyExists,
    Busy,
    InvalidArgument,
    NotEmpty,
    NotPermitted,
    Overtaken,
    TryAgain,
)
from nvstore.protocol import codec
from nvstore.protocol.blocks import DISK_INODE
from nvstore.protocol.limits import ROOT_INODE, check_label
from nvstore.protocol.mirrors import (
    END,
    MAX_BASES,
    START,
    Base,
    BeginPass,
    Claim,
    ClaimMirror,
    MakeMirror,
    MirrorPeer,
    PassPosition,
    PromoteMirror,
    PublishPass,
)
from nvstore.protocol.request import Done
from nvstore.protocol.volumes import VolumeState
from nvstore_daemon.meta.db import inodes, migrations, mirrors, volumes
from nvstore_daemon.meta.db import leases as lease_rows
from nvstore_daemon.meta.db.events import VolumeReplaced
from nvstore_daemon.meta.db.mirrors import MIRRORS, Mirror, Use
from nvstore_daemon.meta.db.transaction import Transaction
from nvstore_daemon.meta.db.volumes import SNAPSHOTS, VOLUMES, Job, JobKind, Snapshot, VolumeRow
from nvstore_daemon.meta.ops import blocks, leases, mirror_sources, round_endings, snapshots
from nvstore_daemon.meta.ops import volumes as volume_ops
from nvstore_daemon.meta.ops.steps import Unfinished

_PAST_ALL_STAGES = 1 << 30
_INODE_GAP = 1 << 32
"""The old source may go on making files. Its numbers must never come to mean other files."""


def claim(tx: Transaction, request: ClaimMirror) -> Claim:
    volume = mirror_sources.own_volume(tx)
    common = _newest_common(tx, volume, request.source, request.bases)
    mirror, offered = mirrors.find(tx.db, volume.id), {base.name for base in request.bases}
    if not (
        mirror
        and _is_same(mirror.source, request.source)
        and (not mirror.base or (common and common.generation == mirror.base))
    ):
        return Claim(False, _is_empty(volume), common.created_ns if common else 0)
    feeder = lease_rows.unless_own(tx.db, mirror.writer, tx.lease.id)
    if feeder and tx.presence.is_connected(feeder.id):
        raise Busy(f"process {feeder.pid} on {feeder.host} is feeding mirror '{volume.name}'")
    mirror.writer, mirror.source_name = tx.lease.id, request.source.name
    if mirror.target and mirror.target not in offered:
        _rewind(tx, volume, mirror)
    MIRRORS.save(tx.db, mirror)
    return Claim(
        follows=True,
        rewinding=mirrors.is_rewinding(tx.db, volume.id),
        base=common.name if common and mirror.base else "",
        target=mirror.target,
        position=unpack(mirror.position),
        unsure_until=unpack(mirror.unsure_until),
    )


def make(tx: Transaction, request: MakeMirror) -> Done:
    volume = volume_ops.require_ready(mirror_sources.own_volume(tx), VolumeState.MIRROR)
    source, old = request.source, mirrors.find(tx.db, volume.id)
    common = _newest_common(tx, volume, source, request.bases)
    if not (request.discard or _is_empty(volume)):
        raise NotEmpty(f"volume '{volume.name}' has data, which a mirror would discard")
    if old is None:
        _end_writing(tx, volume)
    base = common.generation if common else 0
    shown = base or (old.shown if old else 0)
    for generation, kept in mirrors.bases(tx.db, volume.id).items():
        if (kept.peer.cluster, kept.peer.name) == (source.cluster, source.name):
            mirrors.mark(tx.db, volume.id, generation, Use.SPENT, source, 0)
    if old and old.shown:
        mirrors.mark(tx.db, volume.id, old.shown, Use.SPENT, old.source, tx.now_ns)
    mirrors.unmark(tx.db, volume.id, shown)
    mirror = Mirror(volume.id, source.cluster, source.volume_id, source.name, shown, base)
    if volume.block and shown:
        volume.size_bytes = blocks.size_in_snapshot(tx, volume, shown)
    volume.state = VolumeState.MIRROR
    _rewind(tx, volume, mirror)
    MIRRORS.save(tx.db, mirror)
    migrations.shut_out_for_good(tx.db, "mirrors")
    tx.announce(VolumeReplaced(volume.id))
    return Done()


def begin(tx: Transaction, request: BeginPass) -> Done:
    volume, mirror = require_feeder(tx, target="")
    if mirrors.is_rewinding(tx.db, volume.id):
        raise TryAgain(f"mirror '{volume.name}' is undoing an unfinished pass")
    mirror.target, mirror.target_ns = check_label("snapshot", request.target), request.created_ns
    MIRRORS.save(tx.db, mirror)
    return Done()


def publish(tx: Transaction, request: PublishPass) -> Done | Unfinished:
    """The first step is answered only once all caches are empty. Until the second, readers wait."""
    volume, mirror = require_feeder(tx)
    shown = mirrors.snapshot_at(tx.db, volume.id, mirror.shown)
    if not (shown and shown.name == request.target):
        _show_target(tx, volume, mirror, request.target)
    elif request.recalled:
        mirror.recalling_ns = 0
        MIRRORS.save(tx.db, mirror)
        return Done()
    mirror.recalling_ns = tx.now_ns
    MIRRORS.save(tx.db, mirror)
    tx.announce(VolumeReplaced(volume.id))
    return Unfinished(replace(request, recalled=True))


def promote(tx: Transaction, request: PromoteMirror) -> Done:
    volume = volumes.require(tx.db, request.volume)
    if (mirror := mirrors.find(tx.db, volume.id)) is None:
        raise InvalidArgument(f"volume '{volume.name}' is not a mirror; see `nvstore mirror list`")
    if (shown := mirrors.snapshot_at(tx.db, volume.id, mirror.shown)) is None:
        raise Busy(f"mirror '{volume.name}' has yet to finish its first pass")
    if volume.block:
        blocks.require_detached(tx, volume, 0)
    job = Job(volume.id, JobKind.RESTORE, volume.id, shown.generation)
    if mirrors.is_whole(tx.db, volume.id):
        job.stage = _PAST_ALL_STAGES  # It only discards the staging of the source's open rounds.
    mirrors.stop_rewinding(tx.db, volume.id)
    volume_ops.start_job(tx, job)
    volume.state, volume.next_inode = VolumeState.RESTORING, volume.next_inode + _INODE_GAP
    volume.used_bytes, volume.inodes = shown.used_bytes, shown.inodes
    VOLUMES.save(tx.db, volume)
    mirrors.mark(tx.db, volume.id, shown.generation, Use.PROMOTED, mirror.source, tx.now_ns)
    MIRRORS.save(tx.db, replace(mirror, promoted=volume.generation, writer=0))
    tx.announce(VolumeReplaced(volume.id))
    return Done()


def require_feeder(tx: Transaction, target: str | None = None) -> tuple[VolumeRow, Mirror]:
    volume = mirror_sources.own_volume(tx)
    mirror = mirrors.find(tx.db, volume.id)
    if mirror is None or mirror.writer != tx.lease.id or target not in (None, mirror.target):
        raise Overtaken(f"volume '{volume.name}' was promoted, or another process now feeds it")
    return volume, mirror


def unpack(position: bytes) -> PassPosition:
    return codec.decode(PassPosition, position) if position else START


def _show_target(tx: Transaction, volume: VolumeRow, mirror: Mirror, target: str) -> None:
    if not target or target != mirror.target or unpack(mirror.position) != END:
        raise Overtaken(f"the pass into mirror '{volume.name}' is not finished")
    if volumes.find_snapshot(tx.db, volume, target):
        raise AlreadyExists(f"snapshot '{volume.name}@{target}' already exists")
    tx.enter_live(volume)
    inodes.require_directory(tx, ROOT_INODE)
    if volume.block:
        volume.size_bytes = blocks.check_size(inodes.require_file(tx, DISK_INODE).size)
    taken = snapshots.take(tx, volume, target, scheduled=False)
    SNAPSHOTS.save(tx.db, replace(taken, created_ns=mirror.target_ns))
    if mirror.shown:
        mirrors.mark(tx.db, volume.id, mirror.shown, Use.SPENT, mirror.source, tx.now_ns)
    mirror.shown = mirror.base = taken.generation
    mirror.target, mirror.position, mirror.unsure_until = "", b"", b""


def _newest_common(
    tx: Transaction, volume: VolumeRow, source: MirrorPeer, bases: tuple[Base, ...]
) -> Snapshot | None:
    """Raise if this is the source that a promotion refused, and it has not followed us since."""
    mirror_sources.check_peer(source)
    if len(bases) > MAX_BASES + 1:
        raise InvalidArgument(f"a volume keeps up to {MAX_BASES} snapshots for mirrors")
    found = ((volumes.find_snapshot(tx.db, volume, base.name), base) for base in bases)
    same = [own for own, base in found if own and own.created_ns == base.created_ns]
    common = max(same, key=lambda own: own.generation, default=None)
    past = mirrors.if_promoted(tx.db, volume.id)
    if (
        past
        and _is_same(past.source, source)
        and not (common and common.generation >= past.promoted)
    ):
        raise NotPermitted(
            f"volume '{volume.name}' was promoted, and refuses its old source;"
            " mirror it back, or give another name with --as"
        )
    return common


def _end_writing(tx: Transaction, volume: VolumeRow) -> None:
    blocks.require_detached(tx, volume, 0)
    mounts = lease_rows.others_on_live(tx.db, volume.id, tx.lease.id, mounts=True)
    if mounted := volume_ops.first_connected(tx, mounts):
        raise Busy(f"volume '{volume.name}' is mounted on {mounted.host}; unmount it first")
    tx.require_no_delegations(volume.id)
    tx.enter(volume)
    round_endings.abort_all(tx, "the volume became a mirror")
    others = [lease.id for lease in lease_rows.others_on_live(tx.db, volume.id, tx.lease.id)]
    leases.end_soon(tx, others, "lost its volume to a mirror")


def _rewind(tx: Transaction, volume: VolumeRow, mirror: Mirror) -> None:
    base = mirrors.snapshot_at(tx.db, volume.id, mirror.base)
    volume.used_bytes, volume.inodes = (base.used_bytes, base.inodes) if base else (0, 0)
    VOLUMES.save(tx.db, volume)
    mirror.target, mirror.position, mirror.unsure_until = "", b"", b""
    volume_ops.start_job(tx, Job(volume.id, JobKind.REWIND, volume.id, mirror.base))


def _is_same(one: MirrorPeer, other: MirrorPeer) -> bool:
    return (one.cluster, one.volume_id) == (other.cluster, other.volume_id)


def _is_empty(volume: VolumeRow) -> bool:
    is_new = not volume.used_bytes and volume.inodes <= 1 + volume.block
    return is_new and volume.state == VolumeState.READY
