"""Working out exactly which bytes of which files are behind extents that cannot be read."""

import contextlib
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from nvstore.base.errors import Error
from nvstore.base.text import quoted
from nvstore.protocol.extents import DeviceId, Key
from nvstore.protocol.nodes import DeviceMode
from nvstore.protocol.operating import Losses
from nvstore.protocol.upkeep import Check, Expected
from nvstore_daemon.meta.db.extents import Stored
from nvstore_daemon.meta.observer import Observer
from nvstore_daemon.meta.ops import losses
from nvstore_daemon.meta.upkeep import scrub
from nvstore_daemon.meta.upkeep.crew import Crew

_CHECKED_AT_ONCE = 32


class Diagnosis:
    def __init__(self, crew: Crew, observer: Observer) -> None:
        self._crew = crew
        self._observer = observer

    async def summary(self, last: list[Stored], without: Sequence[DeviceId]) -> str:
        found = (await self.name_files(last, without)).losses
        files = {(loss.volume, loss.snapshot, loss.path) for loss in found}
        if not files:
            return f"{len(last)} extents"
        first = found[0]
        place = f"{first.volume}{first.snapshot and '@'}{first.snapshot}:".encode() + first.path
        return quoted(place) + f" and {len(files) - 1} more files" * (len(files) > 1)

    async def name_files(self, found: list[Stored], without: Sequence[DeviceId]) -> Losses:
        """Damaged copies are read, since only some of their blocks may be bad."""
        if not found:
            return Losses(())
        known = (await self._crew.pool(0)).by_id
        bad: dict[Key, frozenset[int]] = {}
        away: set[Key] = set()
        suspects: dict[DeviceId, list[Expected]] = defaultdict(list)
        for one in found:
            for copy in one.extent.copies:
                device = known.get(copy.device)
                removed = without and device and device.mode == DeviceMode.REMOVED
                if device is None or device.is_gone or device.id in without or removed:
                    bad[copy.key] = frozenset()
                elif copy.key in one.damaged and device.is_up:
                    suspects[device.id].append(scrub.expected(one.extent, copy))
                elif copy.key in one.damaged:
                    bad[copy.key] = frozenset()
                elif not device.is_up or (without and device.mode == DeviceMode.MAINTENANCE):
                    away.add(copy.key)
        for id, copies in suspects.items():
            for start in range(0, len(copies), _CHECKED_AT_ONCE):
                bad |= await self._bad_blocks(id, tuple(copies[start : start + _CHECKED_AT_ONCE]))
        lost = {one.extent.id: losses.lost_ranges(one.extent, bad, away) for one in found}
        return await self._observer.read(partial(losses.name_files, lost=lost))

    async def _bad_blocks(
        self, device: DeviceId, copies: tuple[Expected, ...]
    ) -> dict[Key, frozenset[int]]:
        with contextlib.suppress(Error):
            reply = await self._crew.daemons.call(device, Check(device, copies, read=True))
            return {damage.key: frozenset(damage.blocks) for damage in reply.damage}
        return {copy.key: frozenset() for copy in copies}
