"""Finding the copies that repair made after a restored backup was taken.

A device knows the extent and the shard of each of its copies. So where the database names a copy
that is gone, one that it does not name can take its place.
"""

from collections.abc import Collection
from functools import partial

import trio

from nvstore.base.errors import Error, TryAgain
from nvstore.protocol.extents import Copy, DeviceId
from nvstore.protocol.nodes import DeviceState
from nvstore.protocol.upkeep import Check, Held, ListCopies
from nvstore_daemon.meta.db import condemned, copies, devices, extents
from nvstore_daemon.meta.db.extents import ExtentRow
from nvstore_daemon.meta.db.transaction import Transaction
from nvstore_daemon.meta.ops import alarm, moves
from nvstore_daemon.meta.ops.moves import Pool
from nvstore_daemon.meta.upkeep import scrub
from nvstore_daemon.meta.upkeep.context import UpkeepContext


class Adopter:
    def __init__(self, context: UpkeepContext) -> None:
        self._context = context
        self._searched: list[DeviceId] | None = None
        self._searching = trio.Lock()

    async def catch_up(self) -> None:
        """While the alarm is on, search again whenever the devices that are up have changed."""
        async with self._searching:
            if not await self._context.committer.read(alarm.is_on):
                self._searched = None
                return
            up = [
                device.id for device in (await self._context.pool(0)).by_id.values() if device.is_up
            ]
            if up == self._searched:
                return
            try:
                for device in up:
                    await self._find_missing(device)
                for device in up:
                    await self._search(device)
            except Error as error:
                raise TryAgain(f"the devices have not all been searched yet: {error}") from None
            self._searched = up

    async def clear_alarm(self) -> None:
        """A device that came up during the search would delete copies that nobody has looked at."""
        while True:
            await self.catch_up()
            searched = self._searched or ()
            # Until a device has reported, its witness would sound the alarm again.
            if not self._context.heard_from.issuperset(searched):
                await trio.sleep(0.1)
            elif await self._context.committer.write(partial(_clear, searched=searched)):
                return

    async def _find_missing(self, device: DeviceId) -> None:
        after = (await scrub.step(self._context, device, b"", read=False)).after
        while after:
            after = (await scrub.step(self._context, device, after, read=False)).after

    async def _search(self, device: DeviceId) -> None:
        context, after = self._context, b""
        while page := (await context.daemons.call(device, ListCopies(device, after))).copies:
            after, pool = page[-1].key, await context.pool()
            for stored, new in await context.committer.read(partial(_strays, device, page)):
                for replaced in _places_for(pool, stored, new)[:1]:
                    check = Check(device, (scrub.expected(stored.extent, new),), read=True)
                    if not (await context.daemons.call(device, check)).damage:
                        await context.committer.write(partial(_adopt, pool, stored, replaced, new))


def _clear(tx: Transaction, searched: Collection[DeviceId]) -> bool:
    if not alarm.is_on(tx):
        return True
    rows = devices.unfailed_states(tx.db)
    unsearched = {id: state for id, state in rows if id not in searched}
    if DeviceState.UP in unsearched.values():
        return False
    # Whatever they have reported since the alarm, their return has to sound it again.
    devices.reset_witness(tx.db, unsearched)
    alarm.clear(tx)
    return True


def _strays(
    device: DeviceId, page: tuple[Held, ...], tx: Transaction
) -> list[tuple[ExtentRow, Copy]]:
    named = copies.named_among(tx.db, device, [held.key for held in page])
    strays = [held for held in page if held.key not in named]
    known = {one.extent.id: one for one in extents.load_stored(tx.db, {h.extent for h in strays})}
    pairs = ((known.get(held.extent), Copy(held.key, device, held.shard)) for held in strays)
    return [(stored, new) for stored, new in pairs if stored and new not in stored.extent.copies]


def _places_for(pool: Pool, stored: ExtentRow, new: Copy) -> list[Copy | None]:
    """The copies that it could replace, with None for one that is lacking."""
    extent = stored.extent
    same = [copy for copy in extent.copies if copy.shard == new.shard]
    if len(extent.copies) < stored.width and not (extent.parity_shards and same):
        return [None]
    gone = [copy for copy in same if copy.key in stored.damaged or not pool.is_up(copy)]
    gone.sort(key=lambda copy: copy.key not in stored.damaged)
    return [*gone]


def _adopt(
    pool: Pool, stored: ExtentRow, replaced: Copy | None, new: Copy, tx: Transaction
) -> None:
    if moves.replace(tx, pool, stored.extent.id, replaced, new):
        condemned.cancel(tx.db, new.device, new.key)
