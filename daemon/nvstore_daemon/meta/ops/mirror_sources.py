"""The snapshots that a volume keeps for its mirrors, and the list of all mirrors."""

import time
from dataclasses import replace

from nvstore.base.errors import Error, InvalidArgument
from nvstore.protocol.limits import check_label
from nvstore.protocol.mirrors import (
    MAX_BASES,
    Base,
    Bases,
    ListBases,
    ListMirrors,
    MirrorInfo,
    MirrorPeer,
    Mirrors,
    Role,
    SettleBases,
    TakeBase,
)
from nvstore.protocol.request import Done
from nvstore.protocol.volumes import CreateSnapshot
from nvstore_daemon.meta.db import leases, migrations, mirrors, volumes
from nvstore_daemon.meta.db.events import JobAdded
from nvstore_daemon.meta.db.mirrors import MIRROR_SNAPSHOTS, MirrorSnapshot, Use
from nvstore_daemon.meta.db.transaction import Transaction
from nvstore_daemon.meta.db.volumes import VolumeRow
from nvstore_daemon.meta.ops import snapshots

_CLUSTER_ID_BYTES = 16
_REPORT_NS = 5 * 10**9
"""A client has reported what it opened in a snapshot within this long of its last answer."""


def own_volume(tx: Transaction) -> VolumeRow:
    """The lease's, in whatever state."""
    if tx.lease.snapshot or not tx.lease.volume:
        raise InvalidArgument("this request needs a lease on a volume")
    if volume := volumes.if_not_deleted(tx.db, tx.lease.volume):
        return volume
    raise Error("the volume has been deleted")


def check_peer(peer: MirrorPeer) -> MirrorPeer:
    check_label("volume", peer.name)
    if len(peer.cluster) != _CLUSTER_ID_BYTES:
        raise InvalidArgument("that is not a cluster's id")
    return peer


def list_bases(tx: Transaction, request: ListBases) -> Bases:
    volume = own_volume(tx)
    mirror = mirrors.find(tx.db, volume.id)
    return Bases(tuple(mirrors.bases(tx.db, volume.id).values()), mirror.source if mirror else None)


def take_base(tx: Transaction, request: TakeBase) -> Base:
    """Its name is random: generations and ids come round again after a restore of the database."""
    volume, peer = own_volume(tx), check_peer(request.peer)
    if len(mirrors.bases(tx.db, volume.id)) >= MAX_BASES:
        raise InvalidArgument(
            f"volume '{volume.name}' keeps {MAX_BASES} snapshots for mirrors;"
            " delete those of mirrors that have ended"
        )
    day = time.strftime("%Y%m%d-%H%M%S", time.gmtime(tx.now_ns // 10**9))
    name = f"mirror-{day}-{tx.system.random_bytes(4).hex()}"
    taken = snapshots.create(tx, CreateSnapshot(volume.name, name))
    generation = volumes.require_snapshot(tx.db, volume, name).generation
    mirrors.mark(tx.db, volume.id, generation, Use.TAKEN, peer, tx.now_ns)
    migrations.shut_out_for_good(tx.db, "mirrors")  # The release before would note no changes.
    return Base(name, taken.created_ns, peer)


def settle_bases(tx: Transaction, request: SettleBases) -> Done:
    volume, peer = own_volume(tx), check_peer(request.peer)
    for generation, base in mirrors.bases(tx.db, volume.id).items():
        if base.name == request.shown:
            mirrors.mark(tx.db, volume.id, generation, Use.DELIVERED, peer, tx.now_ns)
        elif base.name in request.unneeded:
            mirrors.mark(tx.db, volume.id, generation, Use.SPENT, peer, 0)
            tx.announce(JobAdded())
    return Done()


class Dropper:
    """Goes round the spent snapshots, so that those which are being read hold up no others."""

    def __init__(self) -> None:
        self._after = (0, 0)

    def step(self, tx: Transaction) -> bool:
        spent = mirrors.spent_after(tx.db, self._after)
        self._after = (spent[-1].volume, spent[-1].generation) if len(spent) == 8 else (0, 0)
        for one in spent:
            key = (one.volume, one.generation)
            volume = volumes.if_not_deleted(tx.db, one.volume)
            snapshot = mirrors.snapshot_at(tx.db, *key)
            if not (volume and snapshot) or abs(tx.now_ns - one.since_ns) < _REPORT_NS:
                continue
            # Connected or not: after an outage, its readers may not be back yet.
            read = leases.any_on_snapshot(tx.db, *key)
            if read or snapshots.in_use(tx, snapshot) or mirrors.has_open_file(tx.db, *key):
                MIRROR_SNAPSHOTS.save(tx.db, replace(one, since_ns=tx.now_ns))
            else:
                snapshots.drop(tx, volume, snapshot)
        return False


def list_mirrors(tx: Transaction, request: ListMirrors) -> Mirrors:
    own = tx.token.volume if tx.token else None
    found: list[MirrorInfo | None] = [
        _describe(tx, one.volume, Role.MIRROR, one.source, one.shown, bool(one.target))
        for one in mirrors.unpromoted(tx.db, own)
    ]
    by_peer: dict[tuple[int, bytes, str], list[MirrorSnapshot]] = {}
    for kept in mirrors.unspent(tx.db, own):
        by_peer.setdefault((kept.volume, kept.peer_cluster, kept.peer_name), []).append(kept)
    for (volume, _, _), own_bases in by_peer.items():
        uses = {one.use for one in own_bases}
        role = Role.PROMOTED if Use.PROMOTED in uses else Role.SOURCE
        shown = max((one.generation for one in own_bases if one.use != Use.TAKEN), default=0)
        found.append(_describe(tx, volume, role, own_bases[0].peer, shown, Use.TAKEN in uses))
    order = sorted(filter(None, found), key=lambda one: (one.volume, one.role, one.peer_volume))
    return Mirrors(tuple(order))


def _describe(
    tx: Transaction, volume_id: int, role: Role, peer: MirrorPeer, generation: int, in_pass: bool
) -> MirrorInfo | None:
    if (volume := volumes.if_not_deleted(tx.db, volume_id)) is None:
        return None
    shown = mirrors.snapshot_at(tx.db, volume_id, generation)
    name, created_ns = (shown.name, shown.created_ns) if shown else ("", 0)
    lag_s = max(0, tx.now_ns - created_ns) / 1e9 if shown and role != Role.PROMOTED else None
    other_end = (peer.cluster.hex(), peer.name)
    return MirrorInfo(volume.name, role, *other_end, name, created_ns, lag_s, in_pass)
