"""Giving extents the copies that they lack, the most endangered first. Draining is this too.

It stores no state: each pass surveys the rows that point to trouble, and each move is planned
again just before it is made, so a node that returns costs no more copying.
"""

import heapq
import logging
from collections.abc import AsyncIterator, Callable
from functools import partial

import trio

from nvstore.base.errors import Error, Misplaced
from nvstore.base.tasks import for_each
from nvstore.protocol.extents import DeviceId, ExtentId
from nvstore_daemon.meta.db import extents
from nvstore_daemon.meta.db.database import Database
from nvstore_daemon.meta.db.extents import ExtentRow
from nvstore_daemon.meta.db.transaction import Transaction
from nvstore_daemon.meta.ops import moves
from nvstore_daemon.meta.ops.moves import Pool
from nvstore_daemon.meta.ops.status import RepairState
from nvstore_daemon.meta.upkeep.adoption import Adopter
from nvstore_daemon.meta.upkeep.context import UpkeepContext, breathe, keep_doing

log = logging.getLogger(__name__)

_PAGE_EXTENTS = 128
_PASS_EXTENTS = 1 << 17
_SHORTEST_PASS_S = 30.0
"""A pass gives way to a new survey after this long, or after ten times its own survey."""
_MOVES_PER_DEVICE = 2
_MOST_MOVES = 128
_FIRST_RETRY_S = 2.0
_LONGEST_RETRY_S = 3600.0
_AVOIDED_S = 60.0


class Repairer:
    def __init__(self, context: UpkeepContext, adopter: Adopter) -> None:
        self.is_idle = False
        self._context = context
        self._adopter = adopter
        self._retries: dict[ExtentId, tuple[float, float]] = {}
        """When to try a failed extent again, and how long it last waited."""
        self._failed_targets: dict[DeviceId, float] = {}
        """Until when each is avoided. Its heartbeats may well say that nothing is wrong."""
        self._places: dict[DeviceId, tuple[str, str]] = {}
        """The node and rack of each device, at the last survey."""
        self._signature: object = None
        self._obstacle = self._failure = ""
        self._bytes_per_s = 0.0
        self._rest = trio.CancelScope()
        self._waiters: list[trio.Event] = []

    @property
    def state(self) -> RepairState:
        config, devices = self._context.config, self._context.daemons.map.devices
        planned = config.repair_bytes_per_s * max(1, sum(device.takes_copies for device in devices))
        return RepairState(config.repair_after_s, self._bytes_per_s or planned, self._obstacle)

    async def run(self) -> None:
        await keep_doing(self._turn)

    async def settle(self) -> None:
        """Return once all that needs repair now has been tried."""
        self._retries.clear()
        self._waiters.append(done := trio.Event())
        self._rest.cancel()
        await done.wait()

    async def _turn(self) -> float:
        waiters, self._rest = list(self._waiters), trio.CancelScope()
        await self._adopter.catch_up()
        pool = await (
            self._context.pool(0) if waiters or not self.is_idle else self._context.pool()
        )
        started = trio.current_time()
        if pool.signature != self._signature:
            self._signature = pool.signature
            self._retries.clear()
        queue, stuck = await self._survey(pool)
        survey_s = trio.current_time() - started
        self.is_idle = not queue
        if queue:
            await self._work(queue, pool, max(_SHORTEST_PASS_S, 10 * survey_s))
            return 0
        self._bytes_per_s, self._obstacle = 0, stuck
        for waiter in waiters:
            self._waiters.remove(waiter)
            waiter.set()
        with self._rest:
            await trio.sleep(min(max(1.0, 10 * survey_s), 60.0))
        return 0

    async def _survey(self, pool: Pool) -> tuple[list[ExtentId], str]:
        """Return what can be repaired, in order, and what stands in the way of the rest."""
        margins: dict[ExtentId, int] = {}
        stuck, now = "", trio.current_time()
        async for page in self._suspects(pool):
            if outdated := [one.extent.id for one in page if one.short != pool.is_short(one)]:
                await self._context.committer.write(partial(_review, pool=pool, ids=outdated))
            for one in page:
                if not any(pool.gaps(one)):
                    continue
                if not pool.is_reachable(one.extent):
                    stuck = stuck or "some data has too few copies on devices that are up"
                elif self._retries.get(one.extent.id, (now, 0))[0] > now:
                    stuck = f"repair failed, and will try again: {self._failure}"
                elif pool.plan(one) is None:
                    stuck = "repair needs another node with room, so add a device or a node"
                else:
                    margins[one.extent.id] = pool.margin(one)
            if len(margins) > 2 * _PASS_EXTENTS:
                margins = {id: margins[id] for id in _most_endangered(margins)}
        return _most_endangered(margins), stuck

    async def _suspects(self, pool: Pool) -> AsyncIterator[list[ExtentRow]]:
        places = {id: (device.node, device.rack) for id, device in pool.by_id.items()}
        moved = [id for id, place in places.items() if self._places.get(id, place) != place]
        sources = [partial(_marked, page) for page in (extents.damaged_after, extents.short_after)]
        for source in sources + [partial(_on_device, id) for id in pool.to_empty + moved]:
            after: bytes | None = b""
            while after is not None:
                started = trio.current_time()
                page, after = await self._context.committer.read(partial(source, after=after))
                if page:
                    yield page
                    await breathe(started)
        self._places = places

    async def _work(self, queue: list[ExtentId], surveyed: Pool, longest_s: float) -> None:
        started, moved_bytes, outdated = trio.current_time(), 0, False

        async def repair(id: ExtentId) -> None:
            nonlocal moved_bytes, outdated
            if outdated:
                return
            pool = await self._context.pool()
            late = trio.current_time() - started > longest_s
            outdated = late or (pool is not surveyed and pool.signature != self._signature)
            found = await self._context.committer.read(lambda tx: extents.load_stored(tx.db, [id]))
            now = trio.current_time()
            avoided = {device for device, until in self._failed_targets.items() if until > now}
            if not found or not (move := pool.plan(found[0], avoided)):
                return
            try:
                await self._context.move(move)
            except Error as error:
                retry_at = self._put_off(id, error)
                # With too few good copies, the fault is more likely theirs than the target's.
                if not isinstance(error, Misplaced) and pool.margin(found[0]) >= 0:
                    self._failed_targets[move.target.id] = retry_at + _AVOIDED_S
                return
            self._retries.pop(id, None)
            moved_bytes += move.extent.shard_bytes
            self._bytes_per_s = moved_bytes / max(trio.current_time() - started, 0.001)
            self._obstacle = ""

        await for_each(repair, queue, min(_MOVES_PER_DEVICE * len(surveyed.writable), _MOST_MOVES))
        log.info("repair made %d bytes of copies, with %d extents in need", moved_bytes, len(queue))

    def _put_off(self, id: ExtentId, error: Error) -> float:
        if not isinstance(error, Misplaced) and str(error) != self._failure:
            log.warning("cannot repair extent %s: %s", id.hex(), error)
        self._failure = str(error)
        if len(self._retries) >= _PASS_EXTENTS:
            del self._retries[next(iter(self._retries))]
        wait_s = min(2 * self._retries.get(id, (0, _FIRST_RETRY_S / 2))[1], _LONGEST_RETRY_S)
        self._retries[id] = (trio.current_time() + wait_s, wait_s)
        return self._retries[id][0]


def _most_endangered(margins: dict[ExtentId, int]) -> list[ExtentId]:
    return heapq.nsmallest(_PASS_EXTENTS, margins, key=margins.__getitem__)


def _marked(
    page: Callable[[Database, bytes, int], list[ExtentId]], tx: Transaction, after: bytes
) -> tuple[list[ExtentRow], bytes | None]:
    ids = page(tx.db, after, _PAGE_EXTENTS)
    return extents.load_stored(tx.db, ids), ids[-1] if len(ids) == _PAGE_EXTENTS else None


def _on_device(
    device: DeviceId, tx: Transaction, after: bytes
) -> tuple[list[ExtentRow], bytes | None]:
    page = moves.on_device(tx, device, after, _PAGE_EXTENTS)
    return [one for one, _ in page], page[-1][1].key if len(page) == _PAGE_EXTENTS else None


def _review(tx: Transaction, pool: Pool, ids: list[ExtentId]) -> None:
    moves.review(tx, pool, extents.load_stored(tx.db, ids))
