"""Reading many small ranges from one device in one request."""

from collections.abc import Sequence
from typing import NamedTuple

from nvstore.base.checksum import BLOCK_BYTES, block_checksums, blocks_for
from nvstore.base.errors import Error
from nvstore.extents.devices import Devices
from nvstore.extents.get import by_shard
from nvstore.protocol.extents import BlockRange, Copy, Extent, GetMany


class Wanted(NamedTuple):
    extent: Extent
    copy: Copy
    offset: int
    """In the copy."""
    length: int


def locate(devices: Devices, extent: Extent, offset: int, length: int) -> Wanted | None:
    """Find one good copy that has all of a range.

    Each client prefers devices in one order, so that its batches find neighbouring blocks.
    """
    shard = 0
    if extent.parity_shards:
        (shard, offset, _), *more = by_shard(extent, offset, length)
        if more:
            return None
    usable = [copy for copy in extent.copies if copy.shard == shard and devices.is_quick(copy)]
    if len(usable) > 1:
        usable.sort(key=lambda copy: (devices.cost(copy), copy.device * (devices.turn | 1) % 1009))
    return Wanted(extent, usable[0], offset, length) if usable else None


async def fetch_batch(devices: Devices, batch: Sequence[Wanted]) -> list[bytes | None]:
    """Return each range's bytes, or None where the caller has to ask for them the careful way.

    The copies are on one device, and their blocks together are no more than an extent.
    """
    ranges = tuple(
        BlockRange(
            copy.key,
            offset // BLOCK_BYTES,
            blocks_for(offset % BLOCK_BYTES + length),
            extent.grant or devices.map.grant,
        )
        for extent, copy, offset, length in batch
    )
    blocks = memoryview(bytearray(sum(one.block_count for one in ranges) * BLOCK_BYTES))
    device = batch[0].copy.device
    try:
        await devices.prepare(len(blocks), len(batch))
        request = GetMany(device, ranges, upkeep=devices.for_upkeep)
        reply = await devices.call(device, request, into=[blocks])
    except Error:
        return [None] * len(batch)
    found: list[bytes | None] = []
    for wanted, asked, checksums in zip(batch, ranges, reply.checksums, strict=True):
        size_bytes, start = asked.block_count * BLOCK_BYTES, wanted.offset % BLOCK_BYTES
        own, blocks = blocks[:size_bytes], blocks[size_bytes:]
        actual = block_checksums([own], wanted.extent.id, wanted.copy.shard, asked.first_block)
        found.append(bytes(own[start : start + wanted.length]) if checksums == actual else None)
    return found
