"""Serving an encrypted device: getting its key, and storing it anew when the cluster key changes.

The metadata server may be away for long, so neither the daemon's start nor its other devices wait
for this. A device that only waits is left out of heartbeats, and so is *down*, which makes clients
pause. To report it as failed would end their reads and start repair, so that is kept for a device
whose key the server has refused. Either way the daemon goes on asking.
"""

import logging

import trio

from nvstore.base.errors import AccessDenied, DeviceFailed, Error, Unsupported, WrongKey
from nvstore.protocol.device_keys import UnlockDevice, Unlocked
from nvstore.protocol.extents import DeviceId
from nvstore.protocol.limits import HEARTBEAT_INTERVAL_S
from nvstore.rpc.client import Channel, Endpoint
from nvstore_daemon.storage.devices import Encrypted, LocalDevices, open_store
from nvstore_daemon.storage.disk import EncryptedDisk
from nvstore_daemon.storage.format.superblock import FIRST_LOG_BLOCK, Unusable
from nvstore_daemon.storage.store import Store

log = logging.getLogger(__name__)

_FIRST_RETRY_S = 0.05
_AFTER_REFUSAL_S = 5.0


class Unlocker:
    def __init__(self, endpoint: Endpoint, devices: LocalDevices, meta: Channel) -> None:
        self._endpoint = endpoint
        self._devices = devices
        self._meta = meta

    async def serve(self, drive: Encrypted) -> None:
        """Run until the device fails or is released."""
        with drive.scope:
            async with drive.in_use:
                unlocked = await self._unlock(drive)
                disk = EncryptedDisk(drive.disk, unlocked.key, FIRST_LOG_BLOCK)
                count = len(self._devices.stores.keys() | self._devices.encrypted.keys())
                cluster_id, system = self._endpoint.cluster.cluster_id, self._endpoint.system
                try:
                    store = await open_store(disk, cluster_id, system, count, unlocked.wrapped_key)
                except Unusable as error:
                    self._devices.refuse(disk, error.of(drive.superblock.device))
                    return
                await trio.lowlevel.checkpoint_if_cancelled()
                self._devices.admit(store)
                await self._keep_wrapped(store, unlocked.wrapping)

    async def _unlock(self, drive: Encrypted) -> Unlocked:
        device, said, retry_s = drive.superblock.device, "", _FIRST_RETRY_S
        while True:
            try:
                unlocked = await self._ask(device, drive.superblock.wrapped_key)
            except Error as error:
                if _is_refusal(error):
                    self._devices.refuse(drive.disk, Unusable(f"it is locked: {error}").of(device))
                    retry_s = _AFTER_REFUSAL_S
                elif str(error) != said:
                    log.warning("%s is locked, and waits for its key: %s", drive.disk.name, error)
                said = str(error)
            else:
                self._devices.refused.pop(device, None)
                return unlocked
            await trio.sleep(retry_s)
            retry_s = min(2 * retry_s, HEARTBEAT_INTERVAL_S)

    async def _keep_wrapped(self, store: Store, wrapping: int) -> None:
        said = ""
        while not store.problem:
            if self._devices.wrapping not in (0, wrapping):
                try:
                    unlocked = await self._ask(store.id, store.wrapped_key)
                    if unlocked.wrapped_key != store.wrapped_key:
                        await store.rewrap(unlocked.wrapped_key)
                        log.info("%s has its key wrapped anew", store.name)
                    wrapping, said = unlocked.wrapping, ""
                except Error as error:
                    if str(error) != said:
                        log.warning("cannot wrap the key of %s anew: %s", store.name, error)
                    said = str(error)
            await trio.sleep(HEARTBEAT_INTERVAL_S)

    async def _ask(self, device: DeviceId, wrapped_key: bytes) -> Unlocked:
        return await self._meta.call(UnlockDevice(device, wrapped_key))


def _is_refusal(error: Error) -> bool:
    """A wrong key in the cluster file is about the daemon, and not about this device."""
    about_device = isinstance(error, DeviceFailed | AccessDenied | Unsupported)
    return about_device and not isinstance(error, WrongKey)
