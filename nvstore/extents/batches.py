"""Reading many small ranges from one device in one request."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nvstore.base.checksum import BLOCK_BYTES, checked_ranges, checksum_prefix
from nvstore.base.errors import Error
from nvstore.extents.devices import Devices
from nvstore.extents.get import by_shard
from nvstore.protocol.extents import RANGE, Copy, DeviceId, Extent, GetMany, Key

Found = bytes | bytearray | None
"""None stands for a range that the caller has to ask for the careful way."""


class Wanted(NamedTuple):
    extent: Extent
    copy: Copy
    offset: int
    """In the copy."""
    length: int


@dataclass(slots=True)
class ReadBatch:
    """One request in the making. Its blocks together are no more than an extent."""

    device: DeviceId
    keys: list[Key] = field(default_factory=list)
    prefixes: list[bytes] = field(default_factory=list)
    """What each key's checksums begin with."""
    grants: list[bytes] = field(default_factory=list)
    ranges: bytearray = field(default_factory=bytearray)
    size_blocks: int = 0

    def add(self, extent: Extent, copy: Copy, offset: int, length: int) -> None:
        self.ranges += RANGE.pack(len(self.keys), offset, length)
        self.size_blocks += -(-(offset % BLOCK_BYTES + length) // BLOCK_BYTES)
        self.keys.append(copy.key)
        self.prefixes.append(checksum_prefix(extent.id, copy.shard))
        self.grants.append(extent.grant)

    async def fetch(self, devices: Devices, mutable: bool = False) -> list[Found]:
        count, size_bytes = len(self.ranges) // RANGE.size, self.size_blocks * BLOCK_BYTES
        ranges, pooled = bytes(self.ranges), None
        try:
            await devices.prepare(size_bytes, count)
            own = devices.map.grant
            grants = tuple(grant or own for grant in self.grants) if own or any(self.grants) else ()
            request = GetMany(self.device, tuple(self.keys), ranges, grants, devices.for_upkeep)
            pooled = devices.batch_buffers.try_take(size_bytes)
            blocks = pooled or memoryview(bytearray(size_bytes))
            reply = await devices.call(self.device, request, into=[blocks])
            found = checked_ranges(blocks, reply.checksums, ranges, self.prefixes, mutable)
        except Error:
            return [None] * count
        finally:
            if pooled is not None:
                devices.batch_buffers.give(pooled)
        for number in reply.failed:
            found[number] = None
        return found


def locate(devices: Devices, extent: Extent, offset: int, length: int) -> Wanted | None:
    """Find one good copy that has all of a range."""
    shard = 0
    if extent.parity_shards:
        (shard, offset, _), *more = by_shard(extent, offset, length)
        if more:
            return None
    copy = devices.best_for_batch(extent, shard)
    return Wanted(extent, copy, offset, length) if copy else None


async def fetch_batch(devices: Devices, wanted: Sequence[Wanted]) -> list[Found]:
    """The copies are on one device."""
    batch = ReadBatch(wanted[0].copy.device)
    for one in wanted:
        batch.add(*one)
    return await batch.fetch(devices)
