"""Storing extents again in their volume's new layout. `ops.conversions` decides which, and how.

It gives way to repair, and never fills the pool. Old copies stay for a while after a swap, and for
as long as a backup names them. So on a pool that is nearly full, only a conversion that frees space
goes on, and it waits for each lot of old copies to go before it writes more.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import trio

from nvstore.base.errors import Corrupt, Error, Misplaced
from nvstore.base.tasks import for_each
from nvstore.protocol.extents import Copy, Extent, make_key, shard_bytes
from nvstore.protocol.layout import Layout
from nvstore.protocol.upkeep import REPACK_KEYS, Check, Rebuild, Recode
from nvstore.protocol.volumes import VolumeState
from nvstore_daemon.meta.db import extents
from nvstore_daemon.meta.db.extents import ExtentRow
from nvstore_daemon.meta.db.transaction import Transaction
from nvstore_daemon.meta.observer import Observer
from nvstore_daemon.meta.ops import alarm, conversions, reservations
from nvstore_daemon.meta.ops.conversions import ConversionPage, Work
from nvstore_daemon.meta.ops.moves import Pool
from nvstore_daemon.meta.upkeep import scrub
from nvstore_daemon.meta.upkeep.context import UpkeepContext, breathe, keep_doing
from nvstore_daemon.meta.upkeep.repair import Repairer

log = logging.getLogger(__name__)

_AT_ONCE_PER_DEVICE = 2
_MOST_AT_ONCE = 128
_REST_S = 1.0
_FULL = "the pool is nearly full, so delete files or add devices"
_HELD = "the pool is nearly full, and old copies have yet to go"


class Converter:
    def __init__(self, context: UpkeepContext, observer: Observer, repairer: Repairer) -> None:
        self._context = context
        self._observer = observer
        self._repairer = repairer
        self._after: dict[int, bytes] = {}
        """The last mark that each volume has had its turn for."""
        self._obstacles: dict[int, str] = {}
        self._given_up: list[Copy] = []
        """By the last swaps on a pool that is nearly full."""

    async def run(self) -> None:
        await keep_doing(self._turn)

    def notes(self, tx: Transaction) -> list[str]:
        notes = []
        for conversion, volume in conversions.under_way(tx):
            if volume and volume.state not in (VolumeState.DELETED, VolumeState.PURGING):
                percent = int(100 * conversions.share_done(conversion, volume))
                note = (
                    f"volume {volume.name} is being converted to {volume.layout}: {percent}% done"
                )
                obstacle = self._obstacles.get(volume.id)
                notes.append(f"{note}; it waits because {obstacle}" if obstacle else note)
        return notes

    async def _turn(self) -> float:
        committer, advanced = self._context.committer, False
        found = await committer.read(conversions.under_way)
        ids = [conversion.volume for conversion, _ in found]
        self._after = {id: self._after.get(id, b"") for id in ids}
        self._obstacles = {id: self._obstacles.get(id, "") for id in ids}
        for conversion, volume in found:
            id, started = conversion.volume, trio.current_time()
            if volume and volume.state == VolumeState.DELETED:
                continue
            advanced |= await committer.write(partial(conversions.step, volume_id=id), short=False)
            await breathe(started)
            if volume is None or volume.state == VolumeState.PURGING:
                continue
            if await committer.read(alarm.is_on):
                self._obstacles[id] = "the alarm is on"
            elif not self._repairer.is_idle:
                self._obstacles[id] = "repair comes first"
            else:
                advanced |= await self._convert_page(id)
        return 0 if advanced else _REST_S

    async def _convert_page(self, volume: int) -> bool:
        """Return whether anything came of it."""
        look = partial(conversions.look, volume=volume, after=self._after[volume])
        page = await self._observer.read(look)
        pool, obstacle = await self._context.pool(), ""
        room = _Room(pool, await self._context.committer.read(reservations.unreserved_bytes))
        if self._given_up:
            left = partial(extents.still_condemned, copies=self._given_up)
            self._given_up = await self._context.committer.read(left)
        room.is_held, converted = bool(self._given_up), 0

        async def convert(work: Work) -> None:
            nonlocal obstacle, converted
            if not (cause := _hindrance(pool, work) or room.take(pool, work)):
                try:
                    given_up = await self._convert(pool, page, work)
                except Error as error:
                    log.info(
                        "extent %s is not converted yet: %s", work.stored.extent.id.hex(), error
                    )
                    cause = "" if isinstance(error, Misplaced) else str(error)
                else:
                    self._given_up += given_up if room.is_tight else []
                    converted += 1
                    return
            obstacle = cause or obstacle
            page.put_off.add(work.mark)

        at_once = min(_AT_ONCE_PER_DEVICE * len(pool.writable), _MOST_AT_ONCE, len(page.work))
        await for_each(convert, page.work, at_once)
        if done := len(page.marks) > len(page.put_off):
            settle = partial(conversions.settle, volume_id=volume, page=page)
            await self._context.committer.write(settle, short=False)
        self._obstacles[volume] = "" if converted else obstacle
        self._after[volume] = b"" if page.is_last else max(page.marks)
        return done or converted > 0

    async def _convert(self, pool: Pool, page: ConversionPage, work: Work) -> list[Copy]:
        """Return the copies that it has given up."""
        context, old, kept = self._context, work.stored.extent, _worth_keeping(pool, work)
        with context.reserve(REPACK_KEYS) as serial:
            if kept:
                new = await self._top_up(pool, old, kept, work.layout, serial)
            else:
                new = await self._recode(pool, old, work.layout, serial)
            if given_up := [copy for copy in old.copies if copy not in new.copies]:
                unread = kept or new.copies  # A rebuilt copy has been read back.
                await for_each(partial(self._read_back, new), unread, len(unread))
            await context.committer.write(
                partial(
                    conversions.swap, old=old, new=new, layout=work.layout, changes=page.changes
                )
            )
        return given_up

    async def _top_up(
        self, pool: Pool, old: Extent, kept: Sequence[Copy], layout: Layout, serial: int
    ) -> Extent:
        context, new = self._context, replace(old, copies=tuple(kept))
        for number in range(layout.copies - len(kept)):
            move = pool.plan(ExtentRow(new, layout.copies, frozenset(), short=True))
            if move is None or move.replaced:
                raise Misplaced("no other node has room for a copy")
            copy = Copy(make_key(context.open_keys[0], serial + number), move.target.id)
            await context.pace(copy.device, old.shard_bytes, (one.device for one in kept))
            await context.daemons.call(copy.device, Rebuild(copy.device, copy.key, old, 0))
            new = replace(new, copies=(*new.copies, copy))
        return new

    async def _recode(self, pool: Pool, old: Extent, layout: Layout, serial: int) -> Extent:
        context, holders = self._context, [copy.device for copy in old.copies if pool.is_up(copy)]
        workers = [device for device in holders if context.daemons.is_trusted(device)] or holders
        worker = workers[serial // REPACK_KEYS % len(workers)]
        await context.pace(worker, _stored_bytes(old, layout), holders)
        return await context.daemons.call(worker, Recode(old, layout, context.open_keys[0], serial))

    async def _read_back(self, extent: Extent, copy: Copy) -> None:
        check = Check(copy.device, (scrub.expected(extent, copy),), read=True)
        if (await self._context.daemons.call(copy.device, check)).damage:
            mark = partial(extents.mark_damaged, device=copy.device, keys=[copy.key])
            await self._context.committer.write(mark)
            raise Corrupt("a copy does not read back as it was written")


class _Room:
    """What one page may write."""

    def __init__(self, pool: Pool, unreserved_bytes: int) -> None:
        self.is_held = False
        self.is_tight = False
        """It has let something into the last of the pool."""
        margins = {
            d.id: int(reservations.CONVERSION_MARGIN * d.capacity_bytes) for d in pool.writable
        }
        self._roomy_nodes = len({d.node for d in pool.writable if d.free_bytes > margins[d.id]})
        self._plenty_bytes = unreserved_bytes - sum(margins.values())
        self._last_bytes = max(1, sum(device.free_bytes for device in pool.writable) // 4)

    def take(self, pool: Pool, work: Work) -> str:
        """Return what stands in the way, if anything."""
        old, layout = work.stored.extent, work.layout
        after_bytes = _stored_bytes(old, layout)
        written_bytes = after_bytes - len(_worth_keeping(pool, work)) * old.shard_bytes
        if not written_bytes:
            return ""
        if written_bytes <= self._plenty_bytes and layout.width <= self._roomy_nodes:
            self._plenty_bytes -= written_bytes
            return ""
        if after_bytes > len(old.copies) * old.shard_bytes:
            return _FULL
        if self.is_held or self._last_bytes <= 0:
            return _HELD
        self._last_bytes -= written_bytes
        self.is_tight = True
        return ""


def _stored_bytes(extent: Extent, layout: Layout) -> int:
    return layout.width * shard_bytes(extent.size_bytes, layout.data_shards)


def _hindrance(pool: Pool, work: Work) -> str:
    if not pool.is_reachable(work.stored.extent):
        return "some data has too few copies on devices that are up"
    if (nodes := len({device.node for device in pool.writable})) < work.layout.width:
        return f"it needs {work.layout.width} nodes that take data, and has {nodes}"
    return ""


def _worth_keeping(pool: Pool, work: Work) -> list[Copy]:
    """From copies to copies: good ones, on different nodes, and then racks and emptier devices."""
    stored = work.stored
    if stored.extent.parity_shards or work.layout.parity_shards:
        return []
    good = {
        copy: device
        for copy in stored.extent.copies
        if (device := pool.by_id.get(copy.device)) and device.takes_copies
        if copy.key not in stored.damaged
    }
    kept, racks = list[Copy](), set[str]()
    while good and len(kept) < work.layout.copies:
        best = min(
            good,
            key=lambda c: (good[c].rack in racks, good[c].used_bytes / good[c].capacity_bytes),
        )
        kept.append(best)
        racks.add(good[best].rack)
        good = {copy: device for copy, device in good.items() if device.node != good[best].node}
    return kept
