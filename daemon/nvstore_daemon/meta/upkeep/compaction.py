"""Rewriting the live bytes of sparse extents and fragmented windows, and coding small extents."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

import trio

from nvstore.base.errors import Error, Misplaced, NoSpace
from nvstore.protocol.extents import Extent, ExtentId
from nvstore.protocol.layout import MIN_CODED_BYTES, Layout
from nvstore.protocol.limits import EXTENT_BYTES
from nvstore.protocol.upkeep import MAX_REPACK_PIECES, REPACK_KEYS, Piece, Repack
from nvstore_daemon.meta.db import conversions, extents, repacks
from nvstore_daemon.meta.db.coverage import Steps
from nvstore_daemon.meta.db.database import Database
from nvstore_daemon.meta.db.transaction import Transaction
from nvstore_daemon.meta.observer import Observer
from nvstore_daemon.meta.ops import alarm, repacking, repointing
from nvstore_daemon.meta.ops.moves import Pool
from nvstore_daemon.meta.ops.repacking import RepackCandidate, Window
from nvstore_daemon.meta.upkeep.context import UpkeepContext, breathe, keep_doing

log = logging.getLogger(__name__)

T = TypeVar("T")

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 10.0, 600.0
_WINDOWS_TURN_S = 5.0
"""Under random writes there is always another window, and sparse extents must get their turn."""
_MOST_FAILURES = 3
_FIRST_WINDOW: Window = (0, 0, 0)


@dataclass(slots=True)
class _Pack:
    layout: Layout
    pieces: list[Piece] = field(default_factory=list)
    sources: list[Extent] = field(default_factory=list)
    size_bytes: int = 0
    urgent: bool = False

    def add(self, candidate: RepackCandidate, most_bytes: int = EXTENT_BYTES) -> bool:
        size_bytes = self.size_bytes + candidate.size_bytes
        crowded = len(self.pieces) + len(candidate.pieces) > MAX_REPACK_PIECES
        if self.pieces and (crowded or size_bytes > most_bytes):
            return False
        self.pieces += candidate.pieces
        self.sources += candidate.sources
        self.size_bytes, self.urgent = size_bytes, self.urgent or candidate.urgent
        return True


class _Unreadable:
    """Extents that are left alone for a while.

    One failed read may be a dropped connection, and a full pool is waiting for the space. Lost data
    fails every time, so the pause doubles.
    """

    def __init__(self) -> None:
        self.paused: set[ExtentId] = set()
        self._pauses: dict[ExtentId, tuple[float, float]] = {}
        """When each one's latest pause ends, and its length."""

    def begin_turn(self) -> None:
        now = trio.current_time()
        self._pauses = {
            id: pause for id, pause in self._pauses.items() if now < pause[0] + _LONGEST_PAUSE_S
        }
        self.paused = {id for id, (until, _) in self._pauses.items() if now < until}

    def add(self, ids: Iterable[ExtentId]) -> None:
        for id in ids:
            pause_s = 2 * self._pauses[id][1] if id in self._pauses else _FIRST_PAUSE_S
            pause_s = min(pause_s, _LONGEST_PAUSE_S)
            self._pauses[id] = (trio.current_time() + pause_s, pause_s)
            self.paused.add(id)


class Compactor:
    def __init__(self, context: UpkeepContext, observer: Observer) -> None:
        self._context = context
        self._observer = observer
        self._layout_changes = 0
        """As the turn began. A pack's layout holds only until the next change."""
        self._unreadable = _Unreadable()
        self._last_window = _FIRST_WINDOW
        self._packs = self._failures = self._turn_number = 0
        self._most_bytes = EXTENT_BYTES
        """Of a pack. A full pool may have room only for a small one, which then makes more."""

    async def run(self) -> None:
        await keep_doing(self._turn)

    async def _turn(self) -> float:
        if not await self._context.committer.read(_has_work):
            return 0.5
        self._layout_changes = await self._context.committer.read(_count_layout_changes)
        started, packs_before, self._failures = trio.current_time(), self._packs, 0
        self._unreadable.begin_turn()
        most_bytes = self._most_bytes
        await self._repoint()
        await self._compact_windows()
        await self._compact_extents()
        if self._most_bytes == most_bytes:
            self._most_bytes = EXTENT_BYTES
        if self._packs > packs_before:
            return 0.1
        return min(max(0.5, 10 * (trio.current_time() - started)), 60.0)

    async def _compact_windows(self) -> None:
        after: Window | None = self._last_window
        turn_end = trio.current_time() + _WINDOWS_TURN_S
        while after is not None and self._failures < _MOST_FAILURES:
            pool, paused = await self._context.pool(), self._unreadable.paused
            found, after = await self._look(
                partial(repacking.fragmented_windows, pool=pool, after=after, shunned=paused)
            )
            self._last_window = after or _FIRST_WINDOW
            for candidate in await self._for_all_users(found):
                if self._fits(pool, candidate) and _spares_headroom(pool, candidate):
                    (pack := _Pack(candidate.layout)).add(candidate)
                    await self._rewrite(pack)
            if after and trio.current_time() > turn_end:
                busy = partial(_is_under_writes, volume=after[0])
                if await self._context.committer.read(busy, short=False):
                    return
                turn_end = trio.current_time() + _WINDOWS_TURN_S

    async def _compact_extents(self) -> None:
        packs: dict[tuple[int, Layout], _Pack] = {}
        after: bytes | None = b""
        while after is not None and self._failures < _MOST_FAILURES:
            pool, paused = await self._context.pool(), self._unreadable.paused
            found, after = await self._look(
                partial(repacking.sparse_extents, pool=pool, after=after, shunned=paused)
            )
            for one in filter(partial(self._fits, pool), await self._for_all_users(found)):
                key = (one.volume, one.layout)
                while not packs.setdefault(key, _Pack(one.layout)).add(one, self._most_bytes):
                    await self._rewrite(packs.pop(key))
        for pack in packs.values():
            if pack.urgent or pack.size_bytes >= MIN_CODED_BYTES:
                await self._rewrite(pack)

    async def _for_all_users(self, found: list[RepackCandidate]) -> list[RepackCandidate]:
        """Once any layout has changed, volumes that share an extent may differ in theirs."""
        if not (found and self._layout_changes):
            return found
        ids = {source.id for one in found for source in one.sources}
        users = await self._observer.read(lambda tx: conversions.users_of(tx.db, ids))
        useful, useless = [], []
        for one in found:
            layouts = [user.layout for source in one.sources for user in users[source.id][:1]]
            layout = max(layouts, key=lambda layout: layout.strength, default=one.layout)
            if one.urgent or layout.parity_shards > one.sources[0].parity_shards:
                useful.append(replace(one, layout=layout))
            else:
                useless.append(one.sources[0].id)
        if useless:
            await self._context.committer.write(partial(extents.withdraw_from_coding, ids=useless))
        return useful

    def _fits(self, pool: Pool, candidate: RepackCandidate) -> bool:
        return candidate.size_bytes <= self._most_bytes and _can_place(pool, candidate)

    async def _look(self, start: Callable[[Database, int], Steps[T]]) -> T:
        """Run a look in as many transactions as it takes."""
        steps: Steps[T] | None = None
        results: list[T] = []

        def step(tx: Transaction) -> None:
            nonlocal steps
            steps = steps or start(tx.db, tx.now_ns)
            try:
                while not tx.is_spent:
                    next(steps)
            except StopIteration as end:
                results.append(end.value)

        while not results:
            started = trio.current_time()
            await self._context.committer.write(step, short=False)
            await breathe(started)
        return results[0]

    async def _repoint(self) -> None:
        """Before the next look, to which an extent that is half pointed at would seem sparse."""
        started = trio.current_time()
        while await self._context.committer.write(repointing.step, short=False):
            await breathe(started)
            started = trio.current_time()

    async def _rewrite(self, pack: _Pack) -> None:
        try:
            await self._try_rewrite(pack)
        except Error as error:
            log.info("compaction is put off: %s", error)
            self._failures += 1
            if isinstance(error, NoSpace):
                self._most_bytes = min(self._most_bytes, pack.size_bytes // 2)

    async def _try_rewrite(self, pack: _Pack) -> None:
        context, pool = self._context, await self._context.pool()
        holders = [copy.device for source in pack.sources[:8] for copy in source.copies]
        workers = [device for device in holders if context.daemons.is_trusted(device)] or holders
        self._turn_number += 1
        worker = workers[self._turn_number % len(workers)]
        if repacking.has_room(pool):
            await context.pace(worker, pack.size_bytes, holders)
        with context.reserve(REPACK_KEYS) as serial:
            pieces, lease = tuple(pack.pieces), context.open_keys[0]
            request = Repack(pieces, tuple(pack.sources), pack.layout, lease, serial)
            reply = await context.daemons.call(worker, request)
            if reply.extent is None:
                self._unreadable.add(reply.unreadable)
                return
            nodes = len({device.node for device in pool.present})
            new, layout = reply.extent, pack.layout

            def begin(tx: Transaction) -> None:
                if _count_layout_changes(tx) != self._layout_changes:
                    raise Misplaced("a layout changed while the extent was made")
                repointing.begin(tx, pieces, new, layout, nodes)

            await context.committer.write(begin, short=False)
            await self._repoint()
        self._packs += 1


def _has_work(tx: Transaction) -> bool:
    return repacks.has_work(tx.db) and not alarm.is_on(tx)


def _count_layout_changes(tx: Transaction) -> int:
    return conversions.changes(tx.db)


def _is_under_writes(tx: Transaction, volume: int) -> bool:
    return repacking.is_under_writes(tx.db, tx.now_ns, volume)


def _spares_headroom(pool: Pool, candidate: RepackCandidate) -> bool:
    """Rewriting a window frees no extent by itself, and the headroom is for rewrites that do."""
    roomy = {device.node for device in pool.writable if device.free_bytes >= candidate.size_bytes}
    return len(roomy) >= min(candidate.layout.width, len({device.node for device in pool.present}))


def _can_place(pool: Pool, candidate: RepackCandidate) -> bool:
    """A node that is only away for a while must not cost the moved bytes a copy."""
    layout = candidate.layout
    writable = len({device.node for device in pool.writable})
    present = len({device.node for device in pool.present})
    least = (layout.uncoded if candidate.urgent else layout).least_width
    return writable >= max(least, min(layout.width, present))
