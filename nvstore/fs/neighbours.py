"""Fetching the small files that come next, when a program reads a directory's files in order."""

import contextlib
from collections import OrderedDict, defaultdict
from dataclasses import dataclass

import trio

from nvstore.base.buffers import Budget
from nvstore.base.checksum import BLOCK_BYTES, blocks_for
from nvstore.base.errors import Error
from nvstore.base.units import KIB, MIB
from nvstore.extents.batches import Found, Wanted, fetch_batch, locate
from nvstore.extents.devices import Devices
from nvstore.fs.metadata import Metadata
from nvstore.protocol.extents import DeviceId
from nvstore.protocol.files import Attr, List

SMALL_BYTES = 128 * KIB

_MOST_AHEAD_FILES = 128
_BATCH_BYTES = 2 * MIB
_INODE_GAP = 8
"""Files made one after another have inode numbers this close, with directories in between."""
_IDLE_S = 2.0


@dataclass(slots=True)
class _Fetched:
    version: int
    size: int
    ready: trio.Event
    data: Found = None


class Neighbours:
    """Follows two orders: that of the names, and that of creation. A wrong guess costs a read."""

    def __init__(
        self, metadata: Metadata, devices: Devices, budget: Budget, nursery: trio.Nursery
    ) -> None:
        self._metadata = metadata
        self._devices = devices
        self._budget = budget
        self._nursery = nursery
        self._fetched: OrderedDict[int, _Fetched] = OrderedDict()
        self._previous = self._frontier = self._streak = self._ahead = 0
        self._by_name = False
        self._used_at = 0.0

    async def read(self, attr: Attr, offset: int, end: int) -> memoryview | None:
        """Note a read of a small file, and answer it if this version was fetched."""
        if attr.inode != self._previous:
            self._follow(attr.inode)
        fetched = self._fetched.get(attr.inode)
        if fetched is None or fetched.version != attr.data_version:
            return None
        if not fetched.ready.is_set():
            await fetched.ready.wait()
        if end == attr.size:
            self._drop(attr.inode)
        return None if fetched.data is None else memoryview(fetched.data)[offset:end]

    def _follow(self, inode: int) -> None:
        previous, self._previous, self._used_at = self._previous, inode, trio.current_time()
        self._by_name = self._metadata.prefetch.successor(previous) == inode
        if not self._by_name and not 0 < inode - previous <= _INODE_GAP:
            self._streak = self._ahead = 0
            return
        self._streak += 1
        self._ahead = max(0, self._ahead - 1)
        wanted = min(_MOST_AHEAD_FILES, 2 * self._streak - 2)
        if self._ahead < wanted // 2:
            self._fetch_ahead(self._frontier if self._ahead else inode, wanted - self._ahead)

    def _drop(self, inode: int) -> None:
        if fetched := self._fetched.pop(inode, None):
            self._budget.give(fetched.size)

    def drop_idle(self) -> None:
        if self._fetched and trio.current_time() - self._used_at > _IDLE_S:
            for inode in list(self._fetched):
                self._drop(inode)

    def _fetch_ahead(self, inode: int, count: int) -> None:
        batches: dict[DeviceId, list[tuple[Wanted, _Fetched]]] = defaultdict(list)
        ready: dict[DeviceId, trio.Event] = defaultdict(trio.Event)
        room_bytes, budget = _BATCH_BYTES, self._budget
        while count > 0 and room_bytes > 0 and (attr := self._after(inode)):
            inode, count = attr.inode, count - 1
            self._frontier, self._ahead = inode, self._ahead + 1
            if self._by_name and (request := self._metadata.prefetch.page_ahead_of(inode)):
                self._nursery.start_soon(self._list, request)
            wanted = self._whole(attr)
            if wanted is None or inode in self._fetched:
                continue
            while len(self._fetched) > 2 * _MOST_AHEAD_FILES:
                self._drop(next(iter(self._fetched)))
            if budget.free_bytes < budget.total_bytes // 2 or not budget.try_take(attr.size):
                break
            device = wanted.copy.device
            fetched = self._fetched[inode] = _Fetched(attr.data_version, attr.size, ready[device])
            batches[device].append((wanted, fetched))
            room_bytes -= (blocks_for(attr.size) + 1) * BLOCK_BYTES
        for device, batch in batches.items():
            self._nursery.start_soon(self._fetch, batch, ready[device])

    def _after(self, inode: int) -> Attr | None:
        if self._by_name:
            return self._metadata.cache.attr(self._metadata.prefetch.successor(inode))
        later = map(self._metadata.cache.attr, range(inode + 1, inode + 1 + _INODE_GAP))
        return next(filter(None, later), None)

    def _whole(self, attr: Attr) -> Wanted | None:
        known = self._metadata.cache.small_map(attr) if attr.size <= SMALL_BYTES else None
        if known is None or len(known.slices) != 1 or known.slices[0].length != attr.size:
            return None
        return locate(self._devices, known.extents[0], known.slices[0].extent_offset, attr.size)

    async def _list(self, request: List) -> None:
        with contextlib.suppress(Error):
            self._metadata.prefetch.fetched(request, await self._metadata.call(request))

    async def _fetch(self, batch: list[tuple[Wanted, _Fetched]], ready: trio.Event) -> None:
        try:
            found = await fetch_batch(self._devices, [wanted for wanted, _ in batch])
            for (_, fetched), data in zip(batch, found, strict=True):
                fetched.data = data
        finally:
            ready.set()
