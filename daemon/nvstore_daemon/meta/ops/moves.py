"""Repair, draining and rebalancing are one act: a new copy is made, and takes another's place."""

import functools
import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from nvstore.base.checksum import BLOCK_BYTES
from nvstore.extents import placement
from nvstore.protocol.extents import Copy, DeviceId, Extent, ExtentId
from nvstore.protocol.limits import EXTENT_BYTES
from nvstore.protocol.nodes import Device, DeviceMode
from nvstore.protocol.runs import extent_of
from nvstore_daemon.meta.db import copies as copy_rows
from nvstore_daemon.meta.db import devices, extents, runs
from nvstore_daemon.meta.db.extents import ExtentRow
from nvstore_daemon.meta.db.transaction import Transaction


@dataclass(frozen=True, slots=True)
class Move:
    extent: Extent
    shard: int
    replaced: Copy | None
    target: Device


class Pool:
    """The devices at one moment, and what follows for each extent. It does no I/O."""

    def __init__(self, known: Iterable[Device], grace_s: float) -> None:
        self.by_id = {device.id: device for device in known}
        self.writable = [device for device in self.by_id.values() if device.takes_copies]
        self.out = {
            device.id
            for device in self.by_id.values()
            if device.is_gone or (device.mode != DeviceMode.MAINTENANCE and device.down_s > grace_s)
        }
        """Given up for lost."""
        self.present = [d for d in self.by_id.values() if d.is_in_pool and d.id not in self.out]
        self.to_empty = sorted(self.by_id.keys() - {device.id for device in self.present})
        self._rack_limit = placement.RackLimits(self.by_id.values()).for_width

    @property
    def signature(self) -> object:
        """Differs whenever plans may."""
        return [(d.id, d.node, d.rack, d.state, d.mode) for d in self.by_id.values()], self.out

    def is_up(self, copy: Copy) -> bool:
        return copy.device in self.by_id and self.by_id[copy.device].is_up

    def margin(self, stored: ExtentRow) -> int:
        """How many more failures the extent is sure to survive."""
        extent = stored.extent
        good = sum(self.is_up(copy) and copy.key not in stored.damaged for copy in extent.copies)
        return good - extent.data_shards

    def is_reachable(self, extent: Extent) -> bool:
        return sum(map(self.is_up, extent.copies)) >= extent.data_shards

    def gaps(self, stored: ExtentRow) -> Iterator[tuple[int, Copy | None]]:
        """Yield each shard that needs a new copy, with the copy that it would replace."""
        extent = stored.extent
        if extent.parity_shards:
            held = {copy.shard for copy in extent.copies}
            yield from ((shard, None) for shard in range(stored.width) if shard not in held)
        elif len(extent.copies) < stored.width:
            yield 0, None
        bad = [c for c in extent.copies if c.key in stored.damaged or self._is_out(c.device)]
        leaving = [c for c in extent.copies if c not in bad and c.device in self.to_empty]
        staying = [copy for copy in extent.copies if copy not in bad and copy not in leaving]
        yield from ((c.shard, c) for c in bad + leaving + self._crowded(staying, stored.width))

    def is_short(self, stored: ExtentRow) -> bool:
        copies = [copy for copy in stored.extent.copies if copy.device in self.by_id]
        return len(copies) < stored.width or bool(self._crowded(copies, stored.width))

    def plan(self, stored: ExtentRow, avoided: Collection[DeviceId] = ()) -> Move | None:
        """Return the next step towards health, if any. It goes to `avoided` only if it must."""
        extent = stored.extent
        if not self.is_reachable(extent):
            return None
        for shard, replaced in self.gaps(stored):
            only_crowded = replaced is not None and (
                replaced.key not in stored.damaged and replaced.device not in self.to_empty
            )
            turn, others = int.from_bytes(extent.id) % (1 << 32), self._others(extent, replaced)
            barred = [*avoided, replaced.device] if replaced else avoided
            if not only_crowded and (chosen := self._roomy.choose(1, turn, others, barred)):
                return Move(extent, shard, replaced, chosen[0])
            candidates = self.destinations(stored, replaced, only_crowded)
            elsewhere = [d for d in candidates if not replaced or d.id != replaced.device]
            preferred = [device for device in elsewhere if device.id not in avoided]
            table = placement.PlacementTable(preferred or elsewhere or candidates)
            if chosen := table.choose(1, turn, others):
                return Move(extent, shard, replaced, chosen[0])
        return None

    def destinations(self, stored: ExtentRow, replaced: Copy | None, spread: bool) -> list[Device]:
        """The devices that could take a copy. With `spread`, none that would crowd a rack."""
        others = self._others(stored.extent, replaced)
        nodes, racks = {d.node for d in others}, Counter(d.rack for d in others if d.rack)
        limit = self._rack_limit(stored.width) if spread else stored.width
        return [
            device
            for device in self.writable
            if device.node not in nodes
            and racks[device.rack] < limit
            and device.free_bytes >= stored.extent.shard_bytes + BLOCK_BYTES
        ]

    @functools.cached_property
    def _roomy(self) -> placement.PlacementTable:
        """Nearly every plan can use this, and so takes as long among 1,000 devices as among 10."""
        least_bytes = EXTENT_BYTES + BLOCK_BYTES
        return placement.PlacementTable(d for d in self.writable if d.free_bytes >= least_bytes)

    def _is_out(self, device: DeviceId) -> bool:
        return device in self.out or device not in self.by_id

    def _others(self, extent: Extent, replaced: Copy | None) -> list[Device]:
        copies = [c for c in extent.copies if c != replaced and not self._is_out(c.device)]
        return [self.by_id[copy.device] for copy in copies]

    def _crowded(self, copies: Sequence[Copy], width: int) -> list[Copy]:
        """Those that share a node, or a rack that could hold fewer. Drives and labels move."""
        nodes, racks, crowded = set(), Counter[str](), []
        for copy in copies:
            device = self.by_id[copy.device]
            if device.node in nodes or (
                device.rack and racks[device.rack] >= self._rack_limit(width)
            ):
                crowded.append(copy)
            else:
                nodes.add(device.node)
                racks[device.rack] += 1
        return crowded


def swap(tx: Transaction, pool: Pool, source: Extent, replaced: Copy | None, new: Copy) -> bool:
    """Record a durable copy, unless the extent or the devices have changed so that it is no use.

    A copy that is not recorded is collected like any other that was never committed.
    """
    extent = extents.load(tx.db, [source.id]).get(source.id)
    if extent is None or extent.digest != source.digest:  # It has been given another layout.
        return False
    others = [copy.device for copy in extent.copies if copy != replaced]
    now = {device.id: device for device in devices.load(tx, [new.device, *others])}
    nodes = {now[other].node for other in others if now[other].is_up or other not in pool.out}
    if not now[new.device].takes_copies or now[new.device].node in nodes:
        return False
    return replace(tx, pool, source.id, replaced, new)


def replace(tx: Transaction, pool: Pool, id: ExtentId, replaced: Copy | None, new: Copy) -> bool:
    """Like `swap`, wherever the new copy lies."""
    found = extents.load_stored(tx.db, [id])
    if not found:
        return False
    extent = found[0].extent
    others = [copy for copy in extent.copies if copy != replaced]
    if (replaced and replaced not in extent.copies) or len(others) >= found[0].width:
        return False
    if extent.parity_shards and new.shard in {copy.shard for copy in others}:
        return False
    extents.add_copies(tx, id, [new])
    if replaced:
        extents.condemn_copy(tx, id, replaced.key)
    review(tx, pool, extents.load_stored(tx.db, [id]))
    return True


def review(tx: Transaction, pool: Pool, found: Iterable[ExtentRow]) -> None:
    """Bring up to date the mark by which repair finds an extent that no failure points to."""
    changed = [one for one in found if pool.is_short(one) != one.short]
    extents.mark_short(tx, {one.extent.id: not one.short for one in changed})


def on_device(
    tx: Transaction, device: DeviceId, after: bytes, limit: int
) -> list[tuple[ExtentRow, Copy]]:
    """Return a device's next copies in order of key."""
    rows = copy_rows.page_on(tx.db, device, after, limit)
    in_runs = itertools.islice(runs.copies_on_device(tx.db, device, after), limit)
    rows += [(extent_of(key), key) for key, _ in in_runs]
    rows = sorted(rows, key=lambda row: row[1])[:limit]
    found = {one.extent.id: one for one in extents.load_stored(tx.db, {id for id, _ in rows})}
    return [(found[id], c) for id, key in rows for c in found[id].extent.copies if c.key == key]
