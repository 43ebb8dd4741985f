"""A node's devices, each recovered or refused on its own."""

import contextlib
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import trio

from nvstore.base.errors import DeviceFailed, Unreachable
from nvstore.base.system import System
from nvstore.base.units import format_size
from nvstore.protocol.extents import DeviceId, format_device_id
from nvstore.protocol.nodes import DeviceReport
from nvstore_daemon.storage.disk import RawDisk
from nvstore_daemon.storage.format.superblock import Superblock, Unusable
from nvstore_daemon.storage.index import read_superblock
from nvstore_daemon.storage.recovery import recover
from nvstore_daemon.storage.store import CACHED_COPIES, Store

log = logging.getLogger(__name__)

_SEAL_AFTER_S = 1.0


@dataclass(slots=True)
class Encrypted:
    """A disk that `unlocking` makes a store of, once it has the key."""

    disk: RawDisk
    superblock: Superblock
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)
    in_use: trio.Lock = field(default_factory=trio.Lock)


@dataclass(slots=True)
class LocalDevices:
    stores: dict[DeviceId, Store] = field(default_factory=dict)
    refused: dict[DeviceId, DeviceReport] = field(default_factory=dict)
    drives: dict[str, tuple[str, str]] = field(default_factory=dict)
    """The model and serial number of each disk, by its name."""
    client_requests: int = 0
    on_admit: Callable[[Store], None] = lambda _: None
    encrypted: dict[DeviceId, Encrypted] = field(default_factory=dict)
    """Locked or not."""
    on_encrypted: Callable[[Encrypted], None] = lambda _: None
    wrapping: int = 0
    """From the latest orders."""

    def refuse(self, disk: RawDisk, error: Unusable) -> None:
        assert error.device is not None
        report = DeviceReport(error.device, disk.name, 0, 0, 0, str(error))
        if report != self.refused.get(report.id):
            log.error("cannot serve %s: %s", disk.name, error)
            self.refused[report.id] = report

    def add_encrypted(self, drive: Encrypted) -> None:
        self.encrypted[drive.superblock.device] = drive
        self.on_encrypted(drive)

    def admit(self, store: Store) -> None:
        """Put a store into service while the daemon runs."""
        assert store.id not in self.stores
        self.refused.pop(store.id, None)
        self.stores[store.id] = store
        self._tell_who_is_alone()
        self.on_admit(store)

    async def release(self, name: str) -> None:
        """Return once nothing uses the disk of this name."""
        for drive in [drive for drive in self.encrypted.values() if drive.disk.name == name]:
            drive.scope.cancel()
            async with drive.in_use:
                del self.encrypted[drive.superblock.device]
        for device in [id for id, report in self.refused.items() if report.path == name]:
            del self.refused[device]
        for store in [store for store in self.stores.values() if store.name == name]:
            del self.stores[store.id]
            await store.retire()
        self._tell_who_is_alone()

    def _tell_who_is_alone(self) -> None:
        for store in self.stores.values():
            store.set_sole_device(len(self.stores) == 1)

    def require(self, device: DeviceId) -> Store:
        if (store := self.stores.get(device)) is not None:
            return store
        if report := self.refused.get(device):
            raise DeviceFailed(f"{report.path} has failed: {report.problem}")
        if drive := self.encrypted.get(device):
            raise Unreachable(f"{drive.disk.name} is locked, and waits for its key")
        raise DeviceFailed(f"this node does not have device {format_device_id(device)}")


async def open_store(
    disk: RawDisk, cluster_id: bytes, system: System, device_count: int, wrapped_key: bytes = b""
) -> Store:
    """Recover one of a daemon's `device_count` devices, or raise Unusable."""
    index, allocator = await system.run_blocking(recover, disk, cluster_id, system, wrapped_key)
    store = Store(disk, system, index, allocator, CACHED_COPIES // device_count, device_count == 1)
    log.info(
        "%s is device %s, with %d copies in %s of %s",
        store.name,
        format_device_id(store.id),
        len(store.keys),
        format_size(store.used_bytes),
        format_size(store.capacity_bytes),
    )
    return store


async def open_devices(disks: Sequence[RawDisk], cluster_id: bytes, system: System) -> LocalDevices:
    """Encrypted ones are only identified. Raise DeviceFailed if none is a device at all."""
    devices = LocalDevices()
    nameless: list[str] = []

    def refuse(disk: RawDisk, error: Unusable) -> None:
        if error.device is None:
            nameless.append(f"cannot serve {disk.name}: {error}")
        else:
            devices.refuse(disk, error)

    async def open_plain(disk: RawDisk) -> None:
        try:
            store = await open_store(disk, cluster_id, system, len(disks))
            devices.stores[store.id] = store
        except Unusable as error:
            refuse(disk, error)

    identified: list[tuple[RawDisk, Superblock]] = []
    for disk in disks:
        try:
            superblock, _ = await system.run_blocking(read_superblock, disk, cluster_id)
            identified.append((disk, superblock))
        except Unusable as error:
            refuse(disk, error)
    claims = Counter([*devices.refused, *(found.device for _, found in identified)])
    async with trio.open_nursery() as nursery:
        for disk, superblock in identified:
            device = superblock.device
            if claims[device] > 1:  # One is an image of the other, and either may be the stale one.
                refuse(disk, Unusable("another device has its id; remove the copy").of(device))
            elif superblock.encrypted:
                devices.add_encrypted(Encrypted(disk, superblock))
            else:
                nursery.start_soon(open_plain, disk)
    if not (devices.stores or devices.refused or devices.encrypted):
        raise DeviceFailed("; ".join(nameless))
    for problem in nameless:
        log.error("%s", problem)
    return devices


async def keep_sealed(store: Store) -> None:
    """Seal the log whenever writing pauses, and when cancelled. See too that it can be read."""
    with contextlib.suppress(DeviceFailed):
        try:
            while not store.problem:
                await trio.sleep(_SEAL_AFTER_S)
                await store.seal(_SEAL_AFTER_S)
                await store.probe()
        finally:
            await store.seal()
