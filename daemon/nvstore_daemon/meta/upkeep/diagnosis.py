"""Working out exactly which bytes of which files are behind extents that cannot be read."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from nvstore.base.errors import Error
from nvstore.base.text import quoted
from nvstore.protocol.extents import DeviceId, Key
from nvstore.protocol.nodes import Device, DeviceMode
from nvstore.protocol.operating import Losses
from nvstore.protocol.upkeep import Check, Expected
from nvstore_daemon.meta.db.extents import ExtentRow
from nvstore_daemon.meta.observer import Observer
from nvstore_daemon.meta.ops import losses
from nvstore_daemon.meta.upkeep import scrub
from nvstore_daemon.meta.upkeep.context import UpkeepContext

_CHECKED_AT_ONCE = 32


class Diagnosis:
    def __init__(self, context: UpkeepContext, observer: Observer) -> None:
        self._context = context
        self._observer = observer

    async def summary(self, last: list[ExtentRow], without: Sequence[DeviceId]) -> str:
        found = (await self.name_files(last, without)).losses
        files = {(loss.volume, loss.snapshot, loss.path) for loss in found}
        if not files:
            return f"{len(last)} extents"
        first = found[0]
        place = f"{first.volume}{first.snapshot and '@'}{first.snapshot}:".encode() + first.path
        return quoted(place) + f" and {len(files) - 1} more files" * (len(files) > 1)

    async def name_files(self, found: list[ExtentRow], without: Sequence[DeviceId]) -> Losses:
        """Damaged copies are read, since only some of their blocks may be bad."""
        if not found:
            return Losses(())
        known = (await self._context.pool(0)).by_id
        bad: dict[Key, frozenset[int]] = {}
        away: set[Key] = set()
        suspects: dict[DeviceId, list[Expected]] = defaultdict(list)
        for one in found:
            for copy in one.extent.copies:
                device = known.get(copy.device)
                if device is None or _is_given_up(device, without):
                    bad[copy.key] = frozenset()
                elif copy.key in one.damaged and device.is_up:
                    suspects[device.id].append(scrub.expected(one.extent, copy))
                elif not device.is_up or (without and device.mode == DeviceMode.MAINTENANCE):
                    away.add(copy.key)
        for id, copies in suspects.items():
            for start in range(0, len(copies), _CHECKED_AT_ONCE):
                asked = tuple(copies[start : start + _CHECKED_AT_ONCE])
                try:
                    reply = await self._context.daemons.call(id, Check(id, asked, read=True))
                except Error:
                    away.update(copy.key for copy in copies[start:])
                    break
                bad |= {damage.key: frozenset(damage.blocks) for damage in reply.damage}
        lost = {one.extent.id: losses.lost_ranges(one.extent, bad, away) for one in found}
        return await self._observer.read(partial(losses.name_files, lost=lost))


def _is_given_up(device: Device, without: Sequence[DeviceId]) -> bool:
    """One that has failed is not: a restart, or the right cluster file, may bring it back."""
    removed = device.mode == DeviceMode.REMOVED
    return device.id in without or (removed and bool(without or not device.is_up))
