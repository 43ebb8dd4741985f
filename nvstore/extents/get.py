"""Reading part of an extent into the caller's memory, from whichever copy checks out."""

from nvstore.base.checksum import BLOCK_BYTES, block_checksums, blocks_for
from nvstore.base.errors import CopyMissing, Corrupt, DeviceFailed, Error, Unreachable
from nvstore.extents.devices import Devices
from nvstore.protocol.extents import Copy, Extent, Get
from nvstore.rpc.patience import persist


async def fetch(devices: Devices, extent: Extent, offset: int, into: memoryview) -> None:
    """Fill `into`. After an error it holds undefined bytes.

    Raises CopyMissing if the caller's map may be out of date, and Corrupt if the bytes are lost.
    """
    await devices.prepare()
    try:
        await _from_any_copy(devices, extent, offset, into)
    except (Unreachable, Corrupt):  # An old map may call a device failed that has since recovered.

        async def again() -> None:
            await devices.refresh()
            await salvage(devices, extent, offset, into)

        await persist(again, devices.io_timeout_s, "every copy of the data")


async def salvage(devices: Devices, extent: Extent, offset: int, into: memoryview) -> None:
    """Read once, piecing the range together if every copy is damaged but in different blocks."""
    try:
        await _from_any_copy(devices, extent, offset, into)
    except Corrupt:
        first_block, before = divmod(offset, BLOCK_BYTES)
        half_blocks = blocks_for(before + len(into)) // 2
        if not half_blocks:
            raise
        middle = (first_block + half_blocks) * BLOCK_BYTES
        await salvage(devices, extent, offset, into[: middle - offset])
        await salvage(devices, extent, middle, into[middle - offset :])


async def _from_any_copy(devices: Devices, extent: Extent, offset: int, into: memoryview) -> None:
    # Each client starts at its own copy of each extent, so that many readers spread over them.
    first = (devices.turn + hash(int.from_bytes(extent.id))) % len(extent.copies)
    copies = extent.copies[first:] + extent.copies[:first]
    failures: list[Error] = []
    for copy in sorted(copies, key=lambda copy: not devices.is_trusted(copy.device)):
        try:
            return await fetch_copy(devices, extent, copy, offset, into)
        except (Unreachable, CopyMissing, Corrupt, DeviceFailed) as error:
            failures.append(error.again())  # Its traceback would pin the caller's buffer.
    causes = "; ".join(map(str, failures))
    for kind in (Unreachable, CopyMissing):
        if any(isinstance(failure, kind) for failure in failures):
            raise kind(causes)
    raise Corrupt(f"no copy of the data is intact: {causes}")


async def fetch_copy(
    devices: Devices, extent: Extent, copy: Copy, offset: int, into: memoryview
) -> None:
    """Read whole blocks, of which only the wanted bytes land in `into`, and check them."""
    first_block, before = divmod(offset, BLOCK_BYTES)
    after = -(offset + len(into)) % BLOCK_BYTES
    buffers = [into]
    if before or after:
        edges = memoryview(bytearray(before + after))
        buffers = [edges[:before], into, edges[before:]]
    request = Get(copy.device, copy.key, first_block, blocks_for(before + len(into)))
    for _ in range(2):  # The network can damage a reply too: one mismatch does not blame the copy.
        try:
            reply = await devices.call(copy.device, request, into=buffers)
        except (CopyMissing, Corrupt):
            devices.report_damage(copy.key)
            raise
        if reply.checksums == block_checksums(buffers, extent.id, copy.shard, first_block):
            return
    devices.report_damage(copy.key)
    raise Corrupt(f"the copy on {devices.describe(copy.device)} fails its checksum")
