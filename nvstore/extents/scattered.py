"""Reading many ranges of many extents, in few requests."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from nvstore.base.checksum import BLOCK_BYTES, blocks_for
from nvstore.base.errors import Error
from nvstore.base.tasks import for_each
from nvstore.base.units import KIB
from nvstore.extents.batches import Wanted, fetch_batch, locate
from nvstore.extents.devices import Devices
from nvstore.extents.get import fetch
from nvstore.protocol.extents import DeviceId, Extent, ExtentId
from nvstore.protocol.limits import EXTENT_BYTES

_BATCHED_BYTES = 64 * KIB
_DENSE_RANGES = 32
"""With this many ranges in one extent, reading all that they span is quicker."""
_AT_ONCE = 8


class Range(NamedTuple):
    extent: Extent
    offset: int
    into: memoryview


async def fetch_all(devices: Devices, ranges: Sequence[Range]) -> dict[ExtentId, Error]:
    """Fill every range that can be read, and return what went wrong with the others."""
    await devices.prepare()
    by_extent: dict[ExtentId, list[Range]] = defaultdict(list)
    for one in ranges:
        by_extent[one.extent.id].append(one)
    left: list[Range] = []
    for group in by_extent.values():
        if len(group) < _DENSE_RANGES or not await _read_span(devices, group):
            left += group
    batches, singles = _batched(devices, left)
    failures: dict[ExtentId, Error] = {}

    async def read_batch(batch: list[tuple[Wanted, Range]]) -> None:
        found = await fetch_batch(devices, [wanted for wanted, _ in batch])
        for (_, one), data in zip(batch, found, strict=True):
            if data is None:
                singles.append(one)
            else:
                one.into[:] = data

    async def read_single(one: Range) -> None:
        try:
            if one.extent.id not in failures:
                await fetch(devices, *one)
        except Error as error:
            failures[one.extent.id] = error.again()

    await for_each(read_batch, batches, min(len(batches), _AT_ONCE))
    await for_each(read_single, singles, min(len(singles), _AT_ONCE))
    return failures


async def _read_span(devices: Devices, group: list[Range]) -> bool:
    start = min(one.offset for one in group)
    span = memoryview(bytearray(max(one.offset + len(one.into) for one in group) - start))
    try:
        await fetch(devices, group[0].extent, start, span)
    except Error:  # The damage may lie between the ranges.
        return False
    for _, offset, into in group:
        into[:] = span[offset - start : offset - start + len(into)]
    return True


def _batched(
    devices: Devices, ranges: list[Range]
) -> tuple[list[list[tuple[Wanted, Range]]], list[Range]]:
    batches: list[list[tuple[Wanted, Range]]] = []
    filling: dict[DeviceId, tuple[list[tuple[Wanted, Range]], int]] = {}
    singles = []
    for one in ranges:
        length = len(one.into)
        wanted = (
            locate(devices, one.extent, one.offset, length) if length <= _BATCHED_BYTES else None
        )
        if wanted is None:
            singles.append(one)
            continue
        size_bytes = blocks_for(wanted.offset % BLOCK_BYTES + length) * BLOCK_BYTES
        batch, room_bytes = filling.get(wanted.copy.device, ([], 0))
        if size_bytes > room_bytes:
            batch, room_bytes = [], EXTENT_BYTES
            batches.append(batch)
        batch.append((wanted, one))
        filling[wanted.copy.device] = (batch, room_bytes - size_bytes)
    return batches, singles
