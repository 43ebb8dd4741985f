"""Which extents cannot be read, and which bytes of which files they hold."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from nvstore.base.checksum import BLOCK_BYTES
from nvstore.protocol.extents import DeviceId, Extent, ExtentId, Key
from nvstore.protocol.limits import ROOT_INODE
from nvstore.protocol.operating import Loss, Losses
from nvstore_daemon.meta.db import devices, extents, runs
from nvstore_daemon.meta.db import losses as loss_rows
from nvstore_daemon.meta.db import snapshots as snapshot_rows
from nvstore_daemon.meta.db import volumes as volume_rows
from nvstore_daemon.meta.db.extents import ExtentRow
from nvstore_daemon.meta.db.schema import LIVE
from nvstore_daemon.meta.db.transaction import Transaction

MAX_EXTENTS = 20_000

_MAX_PATH_BYTES = 4 << 20
"""Of all the paths in one reply."""

Ranges = list[tuple[int, int, bool]]
"""The start and end of each, and whether it may return."""


@dataclass(frozen=True, slots=True)
class _Part:
    """The unreadable bytes of one slice."""

    inode: int
    born: int
    died: int
    in_file: tuple[int, int, bool]

    def is_in(self, generation: int) -> bool:
        """Generation 0 is the live volume."""
        return self.born <= generation < self.died if generation else self.died == LIVE


def unreadable(
    tx: Transaction, without: Sequence[DeviceId] = (), least_copies: int = 1
) -> list[ExtentRow]:
    """Extents in use that lack good copies now or, given devices, theirs that would without them.

    A copy that is removed or in maintenance does not make up for one of theirs. Extents that are
    meant to have fewer copies or shards than `least_copies` are left out.
    """
    ids = loss_rows.unreadable_extents(tx.db, without, least_copies, MAX_EXTENTS)
    found = extents.load_stored(tx.db, ids)
    good = loss_rows.serving_devices(tx.db, without)
    others = [id for id in devices.all_ids(tx.db) if id not in good]
    in_runs = _unreadable_members(tx, without or others, good, least_copies)
    return found + list(itertools.islice(in_runs, MAX_EXTENTS - len(found)))


def _unreadable_members(
    tx: Transaction, suspects: Sequence[DeviceId], good: Collection[DeviceId], least_copies: int
) -> Iterator[ExtentRow]:
    """A run counts as in use for as long as any of it is."""
    for row in runs.on_devices(tx.db, suspects):
        for holders, numbers in row.lanes_on(suspects) if row.width >= least_copies else ():
            readable = sum(device in good for device in holders) >= row.data_shards
            if not readable and loss_rows.is_run_in_use(tx.db, row.id):
                yield from extents.stored_members(row, numbers)


def lost_ranges(
    extent: Extent, bad: Mapping[Key, Collection[int]], away: Collection[Key]
) -> Ranges:
    """`bad` has each copy's unreadable blocks, or none if it is all. Those `away` may return."""
    own = {copy.key: bad[copy.key] for copy in extent.copies if copy.key in bad}
    edges = {0, extent.shard_bytes // BLOCK_BYTES}
    edges.update(block + step for blocks in own.values() for block in blocks for step in (0, 1))
    found = Ranges()
    for first, stop in itertools.pairwise(sorted(edges)):
        spoiled = {key for key, blocks in own.items() if not blocks or first in blocks}
        hoped = {copy.shard for copy in extent.copies if copy.key not in spoiled}
        now = {c.shard for c in extent.copies if c.key not in spoiled and c.key not in away}
        for shard in range(extent.data_shards):
            if shard not in now and len(now) < extent.data_shards:
                base = shard * extent.shard_bytes
                may_return = shard in hoped or len(hoped) >= extent.data_shards
                found.append((base + first * BLOCK_BYTES, base + stop * BLOCK_BYTES, may_return))
    return found


def name_files(tx: Transaction, lost: Mapping[ExtentId, Ranges]) -> Losses:
    """Files that no name leads to are left out: they are about to be freed."""
    volumes: dict[int, list[_Part]] = defaultdict(list)
    for row in loss_rows.slices_of(tx, [id for id in lost if lost[id]]):
        volume, inode, born, died, start, length, extent, offset = row
        for first, stop, may_return in lost[extent]:
            if (first := max(first, offset)) < (stop := min(stop, offset + length)):
                in_file = (start + first - offset, start + stop - offset, may_return)
                volumes[volume].append(_Part(inode, born, died, in_file))
    losses, room_bytes = list[Loss](), _MAX_PATH_BYTES
    for volume, parts in sorted(volumes.items()):
        for loss in _name_parts(tx, volume, parts):
            if (room_bytes := room_bytes - len(loss.path) - 160) < 0:
                return Losses(tuple(losses), more=True)
            losses.append(loss)
    return Losses(tuple(losses), more=len(lost) >= MAX_EXTENTS)


def _name_parts(tx: Transaction, volume_id: int, parts: list[_Part]) -> Iterator[Loss]:
    """Each is named once: in the live volume, or else the oldest snapshot with a path to it."""
    if (volume := volume_rows.if_unpurged(tx.db, volume_id)) is None:
        return
    snapshots = snapshot_rows.of_volume(tx.db, volume_id)
    for generation, name in [(0, ""), *((one.generation, one.name) for one in snapshots)]:
        by_inode: dict[int, Ranges] = defaultdict(list)
        for part in parts:
            if part.is_in(generation):
                by_inode[part.inode].append(part.in_file)
        tx.enter(volume, generation)
        paths = sorted(_paths(tx, list(by_inode)))
        for path, inode in paths:
            yield from (Loss(volume.name, name, path, *one) for one in _joined(by_inode[inode]))
        named = {inode for _, inode in paths}
        parts = [part for part in parts if not (part.inode in named and part.is_in(generation))]


def _paths(tx: Transaction, wanted: list[int]) -> list[tuple[bytes, int]]:
    """Entries have no index by inode, so each level of the tree costs one pass over them."""
    places: dict[int, tuple[int, bytes]] = {}
    level = wanted
    while level:
        rows = loss_rows.entries_of(tx, level)
        places.update((inode, (parent, name)) for inode, parent, name in rows)
        level = list({parent for _, parent, _ in rows} - places.keys() - {ROOT_INODE})
    found = []
    for inode in wanted:
        here, path = inode, b""
        while here in places and len(path) < _MAX_PATH_BYTES:
            here, name = places[here]
            path = b"/" + name + path
        if here == ROOT_INODE:
            found.append((path, inode))
    return found


def _joined(ranges: Ranges) -> Ranges:
    joined = Ranges()
    for start, end, may_return in sorted(ranges):
        if joined and start <= joined[-1][1] and may_return == joined[-1][2]:
            joined[-1] = (joined[-1][0], max(end, joined[-1][1]), may_return)
        else:
            joined.append((start, end, may_return))
    return joined
