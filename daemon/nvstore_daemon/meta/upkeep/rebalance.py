"""Evening out how full the devices are, so that a new one takes its share."""

from functools import partial

import trio

from nvstore.base.errors import Error, Misplaced
from nvstore.base.tasks import for_each
from nvstore.protocol.extents import Copy, DeviceId
from nvstore.protocol.limits import EXTENT_BYTES
from nvstore.protocol.nodes import Device
from nvstore_daemon.meta.db import condemned
from nvstore_daemon.meta.db.extents import ExtentRow
from nvstore_daemon.meta.db.transaction import Transaction
from nvstore_daemon.meta.observer import Observer
from nvstore_daemon.meta.ops import alarm, moves, status
from nvstore_daemon.meta.ops.moves import Move, Pool
from nvstore_daemon.meta.upkeep.context import UpkeepContext, breathe, keep_doing
from nvstore_daemon.meta.upkeep.repair import Repairer

_REST_S = 3.0
"""Long enough for heartbeats to show what the last batch did."""
_FRUITLESS_S = 600.0
_AFTER_FAILURE_S = 60.0
_START_SHARE = 0.1
"""Moving starts when two devices differ by this much of the mean, and goes on to half of it."""
_LEAST_MEAN = 0.1
"""An emptier pool counts as this full, or each of its first large writes would be moved again."""
_LEAST_GAP_BYTES = 2 * EXTENT_BYTES
_PAGE_COPIES = 128
_BATCH_MOVES = 1024
_AT_ONCE = 8


class _Fill:
    """How full each device is, as it will be once the planned moves are made."""

    def __init__(
        self, devices: list[Device], live_bytes: dict[DeviceId, int], share: float
    ) -> None:
        self._live_bytes = live_bytes
        mean = sum(live_bytes.values()) / sum(device.capacity_bytes for device in devices)
        self._gap = share * max(mean, _LEAST_MEAN)

    def covers(self, device: Device) -> bool:
        return device.id in self._live_bytes

    def of(self, device: Device, more_bytes: int = 0) -> float:
        return (self._live_bytes[device.id] + more_bytes) / device.capacity_bytes

    def is_uneven(self, source: Device, target: Device) -> bool:
        if self.of(source) - self.of(target) <= self._gap:
            return False
        return self.of(source, -_LEAST_GAP_BYTES // 2) >= self.of(target, _LEAST_GAP_BYTES // 2)

    def shift(self, source: Device, target: Device, size_bytes: int) -> None:
        self._live_bytes[source.id] -= size_bytes
        self._live_bytes[target.id] += size_bytes


class Rebalancer:
    def __init__(self, context: UpkeepContext, observer: Observer, repairer: Repairer) -> None:
        self._context = context
        self._observer = observer
        self._repairer = repairer
        self._uneven_turns = 0
        self._after: dict[DeviceId, bytes] = {}
        self._fruitless: dict[DeviceId, tuple[float, object]] = {}
        """Until when, with the pool as it is, a device has nothing that can move."""
        self._failed_until: dict[DeviceId, float] = {}

    async def run(self) -> None:
        await keep_doing(self._turn)

    async def _turn(self) -> float:
        pool = await self._context.pool()
        devices = [device for device in pool.writable if self._is_usable(device)]
        fill = await self._measure(devices) if len(devices) > 1 and self._repairer.is_idle else None
        if fill is None or not fill.is_uneven(max(devices, key=fill.of), min(devices, key=fill.of)):
            self._uneven_turns = 0
            return _REST_S
        self._uneven_turns += 1
        if self._uneven_turns > 2:  # Else it may only be that daemons report at different times.
            planned: list[Move] = []
            for source in sorted(devices, key=fill.of, reverse=True):
                until, signature = self._fruitless.get(source.id, (0, None))
                if until < trio.current_time() or signature != pool.signature:
                    await self._plan(pool, source, devices, fill, planned)
            await for_each(self._move, planned, _AT_ONCE)
        return _REST_S

    async def _measure(self, devices: list[Device]) -> _Fill | None:
        live_bytes = {device.id: device.used_bytes for device in devices}

        def leave_out_condemned(tx: Transaction) -> bool:
            for device in devices:
                live_bytes[device.id] -= status.condemned_bytes(tx, device.id)
            return not alarm.is_on(tx)

        # Most turns find nothing condemned, and then need no connection of their own.
        if await self._context.committer.read(_has_backlog) and not await self._observer.read(
            leave_out_condemned
        ):
            return None
        return _Fill(devices, live_bytes, _START_SHARE / (2 if self._uneven_turns > 2 else 1))

    async def _plan(
        self, pool: Pool, source: Device, devices: list[Device], fill: _Fill, planned: list[Move]
    ) -> None:
        mean = sum(map(fill.of, devices)) / len(devices)
        taken, first = {move.extent.id for move in planned}, self._after.get(source.id, b"")
        before = len(planned)

        def has_enough() -> bool:
            if len(planned) >= _BATCH_MOVES or fill.of(source) <= mean:
                return True
            return not fill.is_uneven(source, min(devices, key=fill.of))

        while not has_enough():
            started, after = trio.current_time(), self._after.pop(source.id, b"")
            read = partial(moves.on_device, device=source.id, after=after, limit=_PAGE_COPIES)
            page = await self._context.committer.read(read)
            for stored, copy in page:
                if has_enough():
                    return
                self._after[source.id] = copy.key
                if stored.extent.id not in taken and (move := _choose(pool, fill, stored, copy)):
                    planned.append(move)
                    fill.shift(source, move.target, stored.extent.shard_bytes)
            if not page:
                if not first and len(planned) == before:
                    self._fruitless[source.id] = (started + _FRUITLESS_S, pool.signature)
                return
            await breathe(started)

    async def _move(self, move: Move) -> None:
        if self._repairer.is_idle and self._is_usable(move.target):
            try:
                await self._context.move(move)
            except Misplaced:
                pass
            except Error:
                self._failed_until[move.target.id] = trio.current_time() + _AFTER_FAILURE_S

    def _is_usable(self, device: Device) -> bool:
        failed = self._failed_until.get(device.id, 0) > trio.current_time()
        return bool(device.capacity_bytes) and not failed


def _choose(pool: Pool, fill: _Fill, stored: ExtentRow, copy: Copy) -> Move | None:
    if any(pool.gaps(stored)) or not all(map(pool.is_up, stored.extent.copies)):
        return None
    targets = filter(fill.covers, pool.destinations(stored, copy, spread=True))
    target = min(targets, key=fill.of, default=None)
    if target is None or not fill.is_uneven(pool.by_id[copy.device], target):
        return None
    return Move(stored.extent, copy.shard, copy, target)


def _has_backlog(tx: Transaction) -> bool:
    return alarm.is_on(tx) or condemned.has_any(tx.db)
