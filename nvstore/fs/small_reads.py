"""Small reads that arrive together go to each device in one request, with no task of their own."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import trio

from nvstore.base.buffers import Bytes
from nvstore.base.errors import Error
from nvstore.base.units import KIB, MIB
from nvstore.extents.batches import Found, Wanted, fetch_batch, locate
from nvstore.extents.devices import Devices
from nvstore.protocol.extents import DeviceId, Extent

SMALL_BYTES = 64 * KIB

Deliver = Callable[[Bytes | Error], None]
"""Gets the outcome of a read. Memory that is not `bytes` is valid only during the call."""

Asked = tuple[int, int, Deliver]
"""An offset in the file, a length, and where the outcome goes."""

_BATCH_READS = 128
_BATCH_BYTES = MIB
_PATIENCE_S = 0.25
"""After this, reads that have another source go there."""


@dataclass(slots=True)
class _Batch:
    wanted: list[Wanted] = field(default_factory=list)
    asked: list[Asked] = field(default_factory=list)
    size_bytes: int = 0


class SmallReads:
    """A read that fails in its batch, for whatever reason, is handed to `fall_back`."""

    def __init__(
        self,
        devices: Devices,
        nursery: trio.Nursery,
        fall_back: Callable[[int, int, Deliver], None],
    ) -> None:
        self._devices = devices
        self._nursery = nursery
        self._fall_back = fall_back
        self._filling: dict[DeviceId, _Batch] = {}

    def add(self, extent: Extent, extent_offset: int, asked: Asked) -> None:
        wanted = locate(self._devices, extent, extent_offset, asked[1])
        if wanted is None:
            self._fall_back(*asked)
            return
        batch = self._filling.get(wanted.copy.device)
        if batch is None or len(batch.asked) == _BATCH_READS or batch.size_bytes >= _BATCH_BYTES:
            batch = self._filling[wanted.copy.device] = _Batch()
            self._nursery.start_soon(self._fetch, wanted.copy.device, batch)
        batch.wanted.append(wanted)
        batch.asked.append(asked)
        batch.size_bytes += wanted.length

    async def _fetch(self, device: DeviceId, batch: _Batch) -> None:
        if self._filling.get(device) is batch:
            del self._filling[device]
        await self._devices.prepare()
        found: list[Found] = [None] * len(batch.asked)
        redundant = len(batch.wanted[0].extent.copies) > 1
        with trio.move_on_after(_PATIENCE_S if redundant else math.inf) as patience:
            found = await fetch_batch(self._devices, batch.wanted)
        if patience.cancelled_caught:
            self._devices.note_slow(device)
        for (offset, length, deliver), data in zip(batch.asked, found, strict=True):
            if data is None:
                self._fall_back(offset, length, deliver)
            else:
                deliver(data)
