"""Checking that devices hold the copies that the database names, and that those are intact."""

import itertools
from collections.abc import Sequence
from functools import partial

import trio

from nvstore.base.checksum import BLOCK_BYTES
from nvstore.base.errors import Error
from nvstore.base.tasks import for_each
from nvstore.base.units import KIB, MIB
from nvstore.protocol.extents import Copy, DeviceId, Extent, Key
from nvstore.protocol.operating import Scrubbed
from nvstore.protocol.upkeep import Check, Expected
from nvstore_daemon.meta.db import extents
from nvstore_daemon.meta.db.devices import DEVICES, DeviceRow
from nvstore_daemon.meta.db.extents import Stored
from nvstore_daemon.meta.db.transaction import Transaction
from nvstore_daemon.meta.ops import moves
from nvstore_daemon.meta.ops.moves import Pool
from nvstore_daemon.meta.upkeep.crew import Crew, keep_doing

_STEP_COPIES = 256
_STEP_BYTES = 32 * MIB
_LEAST_COST_BYTES = 64 * KIB
_DEVICES_AT_ONCE = 256
_TURN_S = 30.0


def expected(extent: Extent, copy: Copy) -> Expected:
    size_blocks = extent.shard_bytes // BLOCK_BYTES
    return Expected(copy.key, extent.id, copy.shard, size_blocks, extent.shard_digest(copy.shard))


async def step(crew: Crew, device: DeviceId, after: bytes, read: bool) -> Scrubbed:
    """Mark the next copies that are bad, for repair. Those read and found good lose the mark."""
    page = await crew.committer.read(lambda tx: moves.on_device(tx, device, after, _STEP_COPIES))
    last = len(page) < _STEP_COPIES
    if read:
        totals = itertools.accumulate(one.extent.shard_bytes for one, _ in page)
        fitting = sum(total <= _STEP_BYTES for total in totals)
        page, last = page[:fitting], last and fitting == len(page)
    pool = await crew.pool()
    copies = tuple(expected(one.extent, copy) for one, copy in page)
    reply = await crew.daemons.call(device, Check(device, copies, read, read and not after))
    bad = {damage.key for damage in reply.damage}
    cleared = [c.key for one, c in page if read and c.key in one.damaged and c.key not in bad]
    misjudged = [one for one, _ in page if pool.is_short(one) != one.short]
    if bad or cleared or misjudged:
        await crew.committer.write(partial(_record, pool, device, sorted(bad), cleared, misjudged))
    size_bytes = sum(copy.size_blocks for copy in copies) * BLOCK_BYTES
    return Scrubbed(b"" if last else copies[-1].key, len(copies), size_bytes, len(bad))


def _record(
    pool: Pool,
    device: DeviceId,
    bad: Sequence[Key],
    cleared: Sequence[Key],
    misjudged: Sequence[Stored],
    tx: Transaction,
) -> None:
    extents.mark_damaged(tx, device, bad)
    clear = "UPDATE copies SET damaged = 0 WHERE device = ? AND key = ?"
    tx.db.run_many(clear, [(device, key) for key in cleared])
    moves.review(tx, pool, extents.load_stored(tx.db, [one.extent.id for one in misjudged]))


class Scrubber:
    """Reads each device in the background. Its place is stored, so a restart loses little."""

    def __init__(self, crew: Crew) -> None:
        self._crew = crew

    async def run(self) -> None:
        if self._crew.config.scrub_every_s:
            await keep_doing(self._turn)

    async def _turn(self) -> float:
        every_s = self._crew.config.scrub_every_s
        due = await self._crew.committer.read(partial(_due, every_ns=int(every_s * 1e9)))
        await for_each(self._scrub_a_while, due, len(due))
        return 0.1 if due else min(max(every_s / 10, 1), _TURN_S)

    async def _scrub_a_while(self, row: DeviceRow) -> None:
        crew, after, until = self._crew, row.scrub_after, trio.current_time() + _TURN_S
        try:
            while True:
                started, done = trio.current_time(), await step(crew, row.id, after, read=True)
                after, cost_bytes = (
                    done.after,
                    max(done.size_bytes, done.copies * _LEAST_COST_BYTES),
                )
                await trio.sleep_until(started + cost_bytes / crew.config.scrub_bytes_per_s)
                if not after or trio.current_time() > until:
                    break
        except Error:
            await trio.sleep_until(until)
            if not after:
                return
        await crew.committer.write(partial(_save_place, device=row.id, after=after))


def _due(tx: Transaction, every_ns: int) -> list[DeviceRow]:
    where = "state = 'up' AND abs(? - scrubbed_ns) >= ? ORDER BY scrubbed_ns LIMIT ?"
    return DEVICES.select(tx.db, where, tx.now_ns, every_ns, _DEVICES_AT_ONCE)


def _save_place(tx: Transaction, device: DeviceId, after: bytes) -> None:
    tx.db.run("UPDATE devices SET scrub_after = ? WHERE id = ?", after, device)
    if not after:
        tx.db.run("UPDATE devices SET scrubbed_ns = ? WHERE id = ?", tx.now_ns, device)
