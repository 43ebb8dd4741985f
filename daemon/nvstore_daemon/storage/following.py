"""Taking and releasing drives while the daemon runs, as `devices` in its config changes.

A restart would take the daemon's other drives out of service for as long as their recovery lasts.
The file is watched, and no signal is needed, so whoever may write it needs no process id.

Only a change of the file opens a drive. One that failed, or was missing at the start, is not tried
again and again: each try would hold it exclusively, and so could refuse the operator's format.
"""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

import trio

from nvstore.base.errors import Error
from nvstore.base.text import printable
from nvstore.rpc.client import Endpoint
from nvstore_daemon.storage import drives
from nvstore_daemon.storage.config import StorageConfig, read_devices, version_of
from nvstore_daemon.storage.devices import LocalDevices, open_devices
from nvstore_daemon.storage.disk import DirectDisk, RawDisk
from nvstore_daemon.storage.index import read_superblock

log = logging.getLogger(__name__)

_LOOK_EVERY_S = 1.0


class DriveFollower:
    def __init__(
        self,
        config: StorageConfig,
        disks: Sequence[RawDisk],
        devices: LocalDevices,
        endpoint: Endpoint,
    ) -> None:
        assert config.path
        self._config, self._path = config, config.path
        self._disks = {disk.name: disk for disk in disks if isinstance(disk, DirectDisk)}
        self._listed = set(config.devices)
        self._devices = devices
        self._endpoint = endpoint

    async def run(self) -> None:
        seen = self._config.version
        for name in self._disks.keys() - self._identified():  # It may be there to be formatted.
            await self._release(name)
        while True:
            if (version := version_of(self._path)) not in (seen, None):
                seen = version
                await self._follow()
            await trio.sleep(_LOOK_EVERY_S)

    def close(self) -> None:
        """Call this once nothing uses the stores any more."""
        for disk in self._disks.values():
            disk.close()

    async def _follow(self) -> None:
        try:
            paths = read_devices(self._path)
        except Error as error:
            log.warning("keeping the devices that were listed before: %s", error)
            return
        listed = {printable(path): path for path in paths}
        unlisted = self._disks.keys() - listed.keys()
        missing = [path for path in paths if path not in self._listed and not os.path.exists(path)]
        if unlisted and missing:  # A mistyped path, or another host's config.
            log.error("releasing no drive, since %s does not exist", printable(missing[0]))
        else:
            self._listed = set(paths)
            for name in unlisted:
                await self._release(name)
        for name, path in listed.items():
            if name in self._disks and not self._is_held(name, path):
                await self._release(name)
            if name not in self._disks:
                await self._take(path)

    def _identified(self) -> set[str]:
        names = {store.name for store in self._devices.stores.values()}
        names |= {drive.disk.name for drive in self._devices.encrypted.values()}
        return names | {report.path for report in self._devices.refused.values()}

    def _is_held(self, name: str, path: Path) -> bool:
        """False once `path` has come to mean another drive."""
        try:
            held, named = os.fstat(self._disks[name].descriptor), path.stat()
        except OSError:
            return True
        return os.path.samestat(held, named)

    async def _take(self, path: Path) -> None:
        system, cluster_id = self._endpoint.system, self._endpoint.cluster.cluster_id
        try:
            disk = await system.run_blocking(DirectDisk, path)
        except Error as error:
            log.error("%s", error)
            return
        self._disks[disk.name] = disk
        try:
            superblock, _ = await system.run_blocking(read_superblock, disk, cluster_id)
            if superblock.device in self._devices.stores.keys() | self._devices.encrypted.keys():
                raise Error("another device has its id; remove the copy")
            opened = await open_devices([disk], cluster_id, system)
        except Error as error:
            self._disks.pop(disk.name).close()
            log.error("cannot serve %s: %s", disk.name, error)
            return
        self._devices.drives[disk.name] = drives.identify(path)
        self._devices.refused.update(opened.refused)
        for store in opened.stores.values():
            self._devices.admit(store)
        for drive in opened.encrypted.values():
            self._devices.add_encrypted(drive)

    async def _release(self, name: str) -> None:
        await self._devices.release(name)
        await self._endpoint.system.run_blocking(self._disks.pop(name).close)
        log.info("released %s", name)
