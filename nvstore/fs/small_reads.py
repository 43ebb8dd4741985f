"""Reads of open files that need no task of their own: those that were fetched ahead, and small
scattered ones, which go to each device in one request if they arrive together."""

import enum
import logging
import math
from collections.abc import Callable
from typing import Any

import trio

from nvstore.base.buffers import Bytes
from nvstore.base.checksum import BLOCK_BYTES
from nvstore.base.errors import Error
from nvstore.base.units import KIB, MIB
from nvstore.extents.batches import Batch, locate
from nvstore.extents.devices import Devices
from nvstore.fs.file import Handle
from nvstore.fs.metadata import Metadata
from nvstore.protocol.extents import DeviceId
from nvstore.protocol.limits import WINDOW_BYTES

log = logging.getLogger(__name__)

Deliver = Callable[[Any, Bytes | Error], None]
"""Gets a read's tag and its outcome. A memoryview is valid only during the call."""

_Asked = tuple[Handle, int, int, Deliver, object]

_SMALL_BYTES = 64 * KIB
_BATCH_READS = 128
_BATCH_BLOCKS = MIB // BLOCK_BYTES
_PATIENCE_S = 0.25
"""After this, reads that have another source go there."""


class Start(enum.Enum):
    DELIVERED = enum.auto()
    PENDING = enum.auto()
    DECLINED = enum.auto()
    """It has to be made through the handle."""


class SmallReads:
    """A read that fails in its batch, for whatever reason, is made again through its handle."""

    def __init__(self, metadata: Metadata, devices: Devices, nursery: trio.Nursery) -> None:
        self._metadata = metadata
        self._devices = devices
        self._nursery = nursery
        self._filling: dict[DeviceId, tuple[Batch, list[_Asked]]] = {}

    def start(
        self, handle: Handle, offset: int, length: int, deliver: Deliver, tag: object
    ) -> Start:
        file, end = handle.file, offset + length
        attr = self._metadata.known_attr(file.inode)
        if attr is None or not offset < end <= attr.size or handle.loss:
            return Start.DECLINED
        if file.writer.touches(offset, end):
            return Start.DECLINED
        if length > _SMALL_BYTES or not file.readahead.is_scattered(attr, offset, end):
            if (data := file.readahead.read_fetched(attr, offset, end)) is None:
                return Start.DECLINED
            deliver(tag, data)
            return Start.DELIVERED
        if (whole := file.reader.find_whole(attr, offset, end)) is None:
            if file.reader.find(attr, offset, end) != []:
                return Start.DECLINED
            deliver(tag, bytes(length))
            return Start.DELIVERED
        if (wanted := locate(self._devices, *whole, length)) is None:
            return Start.DECLINED
        device = wanted.copy.device
        filling = self._filling.get(device)
        if (
            not filling
            or len(filling[1]) == _BATCH_READS
            or filling[0].size_blocks >= _BATCH_BLOCKS
        ):
            filling = self._filling[device] = (Batch(device), [])
            self._nursery.start_soon(self._fetch, *filling, len(wanted.extent.copies) > 1)
        filling[0].add(*wanted)
        filling[1].append((handle, offset, length, deliver, tag))
        return Start.PENDING

    def start_carefully(self, *asked: *_Asked) -> None:
        self._nursery.start_soon(_read_carefully, *asked)

    async def _fetch(self, batch: Batch, waiting: list[_Asked], redundant: bool) -> None:
        if self._filling.get(batch.device, (None,))[0] is batch:
            del self._filling[batch.device]
        with trio.move_on_after(_PATIENCE_S if redundant else math.inf):
            for asked, data in zip(waiting, await batch.fetch(self._devices), strict=True):
                if data is None:
                    self.start_carefully(*asked)
                else:
                    asked[3](asked[4], data)
            return
        self._devices.note_slow(batch.device)
        for asked in waiting:
            self.start_carefully(*asked)


async def _read_carefully(
    handle: Handle, offset: int, length: int, deliver: Deliver, tag: object
) -> None:
    data: Bytes | Error
    try:
        if length <= WINDOW_BYTES:
            data = await handle.read(offset, length)
        else:
            data = memoryview(bytearray(length))
            await handle.read_into(offset, data)
    except Error as error:
        data = error
    except Exception as error:  # One request's failure must not take the mount away.
        log.exception("a read failed")
        data = Error(f"internal error: {error!r}")
    deliver(tag, data)
