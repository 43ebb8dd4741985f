"""The serving leader's backup records: which devices get a record, and when it is deleted."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import trio

from nvstore.base.checksum import BLOCK_BYTES
from nvstore.base.errors import Error
from nvstore.extents import placement
from nvstore.protocol.extents import DeviceId, Key
from nvstore.protocol.nodes import Device
from nvstore_daemon.meta.backup.device_records import DeviceRecords
from nvstore_daemon.meta.backup.records import Name
from nvstore_daemon.meta.db import condemned, volumes
from nvstore_daemon.meta.db.transaction import Transaction
from nvstore_daemon.meta.upkeep.context import UpkeepContext

_LEAST_NODES = 3
_STEP_ROWS = 512
_AVOIDED_S = 600.0


class RecordStore:
    def __init__(self, context: UpkeepContext) -> None:
        self.on_devices = DeviceRecords(context.daemons)
        self._context = context
        self._devices: dict[DeviceId, Device] = {}
        self._wanted_nodes = _LEAST_NODES
        self._avoided: dict[DeviceId, float] = {}

    @property
    def nodes_up(self) -> tuple[str, ...]:
        return tuple(sorted({device.node for device in self._devices.values() if device.is_up}))

    @property
    def nodes_in_pool(self) -> int:
        """Without those that wait for their upgrade."""
        return self.nodes_of(self._devices.keys() - self.on_devices.too_old.keys())

    @property
    def all_have_reported(self) -> bool:
        """Until then, one may yet show that the database has gone back in time."""
        return all(d.id in self._context.heard_from for d in self._devices.values() if d.is_up)

    async def survey(self, max_age_s: float = 0) -> dict[DeviceId, Error]:
        """Return the devices that are up, and have not said what they hold."""
        self._devices = (await self._context.pool(max_age_s)).by_id
        return await self.on_devices.survey([d.id for d in self._devices.values() if d.is_up])

    async def choose(self, turn: int) -> list[DeviceId]:
        """Return devices on enough nodes to outlast whatever any volume's data outlasts."""
        self._wanted_nodes = max(
            _LEAST_NODES, await self._context.committer.read(_most_failures) + 1
        )
        usable, chosen = self._usable(), list[Device]()
        for candidates in (self._without_faults(usable), usable):
            lacking = self._wanted_nodes - len(chosen)
            chosen += placement.PlacementTable(candidates).choose(lacking, turn, chosen)
        return [device.id for device in chosen]

    def avoid(self, devices: Iterable[DeviceId]) -> None:
        self._avoided.update(dict.fromkeys(devices, trio.current_time() + _AVOIDED_S))

    def nodes_of(self, devices: Iterable[DeviceId]) -> int:
        """Count those that are there to stay."""
        known = (self._devices[device] for device in devices if device in self._devices)
        return len({device.node for device in known if device.is_in_pool})

    def could_spread_further(self, *names: Name) -> bool:
        available = len({device.node for device in self._without_faults(self._usable())})
        return self.nodes_of(self.on_devices.holders(*names)) < min(self._wanted_nodes, available)

    async def discard(self, unwanted: Callable[[Name], bool]) -> None:
        """They go as any condemned copy does, and so not while the deletion alarm is on."""
        doomed = [
            (device, name, size_blocks)
            for device, names in self.on_devices.held.items()
            for name, size_blocks in names.items()
            if unwanted(name)
        ]
        for start in range(0, len(doomed), _STEP_ROWS):
            step = doomed[start : start + _STEP_ROWS]
            rows = [(device, name.key, blocks * BLOCK_BYTES) for device, name, blocks in step]
            await self._context.committer.write(partial(_condemn, rows=rows))
            for device, name, _ in step:
                self.on_devices.held.get(device, {}).pop(name, None)

    def _usable(self) -> list[Device]:
        return [
            d for d in self._devices.values() if d.takes_copies and d.id in self.on_devices.held
        ]

    def _without_faults(self, devices: list[Device]) -> list[Device]:
        now = trio.current_time()
        return [device for device in devices if self._avoided.get(device.id, now) <= now]


def _most_failures(tx: Transaction) -> int:
    copies, parity = volumes.most_redundancy(tx.db)
    return int(max((copies or 1) - 1, parity or 0))


def _condemn(tx: Transaction, rows: Sequence[tuple[DeviceId, Key, int]]) -> None:
    condemned.add_due(tx.db, rows)
