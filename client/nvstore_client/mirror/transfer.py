"""Moving the pages of one pass from the source to the mirror.

Three things overlap, so that a long round trip is waited for only once:

    ask the source for a page ─▶ read and store its extents, many at once ─▶ apply pages in order

A storage daemon that takes half a minute over one extent counts as dead. So the bytes in flight
follow the link: they grow while they arrive soon, and halve when they do not.
"""

from dataclasses import dataclass, field

import trio

from nvstore.base.buffers import BufferPool
from nvstore.base.errors import Unreachable
from nvstore.base.tasks import first_cause
from nvstore.base.units import MIB
from nvstore.extents.keys import Reservation
from nvstore.extents.put import Contents, store_stripe
from nvstore.extents.scattered import Range, fetch_all
from nvstore.fs.filesystem import FileSystem
from nvstore.protocol.extents import Extent, ExtentId
from nvstore.protocol.limits import EXTENT_BYTES
from nvstore.protocol.mirrors import END, MAX_PAGE_ITEMS, ApplyPage, Claim, GetPage, Page
from nvstore.rpc.patience import persist
from nvstore_client.mirror import packing
from nvstore_client.mirror.packing import PackedExtent

_MOST_IN_FLIGHT_BYTES = 128 * MIB
_SOON_S, _LATE_S = 2.0, 8.0
_PAGES_AHEAD = 8


@dataclass(frozen=True, slots=True)
class PageSize:
    """No more than a few pages are sent again after a crash."""

    most_bytes: int = 128 * MIB
    most_items: int = MAX_PAGE_ITEMS


@dataclass(slots=True)
class PassTotals:
    sent_bytes: int = 0
    pages: int = 0
    """Those that the mirror has applied."""


@dataclass(slots=True)
class _Moving:
    page: Page
    keys: Reservation
    loads: list[PackedExtent]
    stored: list[trio.Event] = field(default_factory=list)


class _Window:
    def __init__(self) -> None:
        self._size_bytes, self._used_bytes = EXTENT_BYTES, 0
        self._halved_at = trio.current_time()
        self._waiting = trio.lowlevel.ParkingLot()

    async def take(self, size_bytes: int) -> None:
        while self._used_bytes + size_bytes > self._size_bytes:
            await self._waiting.park()
        self._used_bytes += size_bytes

    def give(self, size_bytes: int, started: float) -> None:
        now = trio.current_time()
        if now - started < _SOON_S:  # A few bytes that arrive soon prove nothing about many.
            grown = min(self._size_bytes + size_bytes, 2 * self._used_bytes, _MOST_IN_FLIGHT_BYTES)
            self._size_bytes = max(self._size_bytes, grown)
        elif now - started > _LATE_S and started > self._halved_at:
            self._size_bytes, self._halved_at = max(self._size_bytes // 2, EXTENT_BYTES), now
        self._used_bytes -= size_bytes
        self._waiting.unpark_all()


class PageTransfer:
    def __init__(
        self, source: FileSystem, mirror: FileSystem, size: PageSize, tally: PassTotals
    ) -> None:
        self._source, self._mirror, self._size, self._tally = source, mirror, size, tally
        self._buffers = BufferPool(_MOST_IN_FLIGHT_BYTES)

    async def run(self, claim: Claim) -> None:
        """Return once the mirror has applied the last page of `claim.target`."""
        self._window = _Window()
        sender, receiver = trio.open_memory_channel[_Moving](_PAGES_AHEAD)
        reservations: set[Reservation] = set()
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._ask, claim, sender, reservations, nursery)
                async for moving in receiver:
                    await self._apply(claim.target, moving)
                    moving.keys.close()
                    reservations.remove(moving.keys)
        except ExceptionGroup as group:
            raise first_cause(group) from None
        finally:
            for keys in reservations:
                keys.close()

    async def _ask(
        self,
        claim: Claim,
        sender: trio.MemorySendChannel[_Moving],
        reservations: set[Reservation],
        nursery: trio.Nursery,
    ) -> None:
        position, size, lease = claim.position, self._size, self._mirror.lease
        while position != END:
            bounds = (position, claim.unsure_until, size.most_bytes, size.most_items)
            page = await self._source.lease.call(GetPage(claim.base, claim.target, *bounds))
            reservations.add(keys := lease.keys.reserve())
            moving = _Moving(page, keys, packing.pack(page.pieces, keys, lease.granted.layout))
            extents = {extent.id: extent for extent in page.extents}
            for load in moving.loads:
                await self._window.take(load.size_bytes)
                moving.stored.append(stored := trio.Event())
                nursery.start_soon(self._move, load, extents, keys, stored)
            await sender.send(moving)
            position = page.stop
        sender.close()

    async def _move(
        self,
        load: PackedExtent,
        extents: dict[ExtentId, Extent],
        keys: Reservation,
        stored: trio.Event,
    ) -> None:
        started, mirror = trio.current_time(), self._mirror
        async with self._buffers.borrowed(load.size_bytes) as buffer:
            await self._read(load, extents, buffer)
            contents, layout = Contents(keys, [buffer], load.number), mirror.lease.granted.layout
            (load.extent,) = await store_stripe(mirror.devices, [contents], layout, load.plan)
        self._window.give(load.size_bytes, started)
        self._tally.sent_bytes += sum(piece.length for piece, _ in load.parts)
        stored.set()

    async def _read(
        self, load: PackedExtent, extents: dict[ExtentId, Extent], into: memoryview
    ) -> None:
        """The source's checksums are verified here, and the mirror's made from the same bytes."""
        devices, ranges, end = self._source.devices, [], 0
        for piece, at in load.parts:
            if at > end:
                into[end:at] = bytes(at - end)
            end = at + piece.length
            ranges.append(Range(extents[piece.extent], piece.extent_offset, into[at:end]))

        async def attempt() -> None:
            for id, error in (await fetch_all(devices, ranges)).items():
                if isinstance(error, Unreachable):
                    await devices.refresh()
                inode = next(piece.inode for piece, _ in load.parts if piece.extent == id)
                raise type(error)(f"cannot read inode {inode} of the source: {error}")

        await persist(attempt, devices.io_timeout_s, "every copy of the data")

    async def _apply(self, target: str, moving: _Moving) -> None:
        for stored in moving.stored:
            await stored.wait()
        request = ApplyPage(target, *packing.as_stored(moving.page, moving.loads))
        await self._mirror.lease.call(request, only_under=moving.keys.lease)
        self._tally.pages += 1
