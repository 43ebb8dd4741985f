"""Storing an extent: its copies go out at once, and move to other devices if they must."""

import hashlib
from collections.abc import Sequence

import trio

from nvstore.base.buffers import Bytes
from nvstore.base.checksum import BLOCK_BYTES, block_checksums
from nvstore.base.errors import Error, NoSpace, TryAgain, Unavailable
from nvstore.base.tasks import for_each
from nvstore.extents import placement
from nvstore.extents.devices import Devices
from nvstore.extents.keys import Reservation
from nvstore.protocol.extents import Copy, DeviceId, Extent, ExtentId, Put
from nvstore.protocol.nodes import Device, DeviceState
from nvstore.rpc.patience import persist

_PADDING = memoryview(bytes(BLOCK_BYTES))
_RECLAIM_WAIT_S = 15.0
"""A full pool is an error at once, unless deleted data is about to make room."""


async def store(
    devices: Devices, keys: Reservation, buffers: Sequence[Bytes], copies: int
) -> Extent:
    """Return once the bytes are durable on `copies` nodes, or on two if no more are up."""
    upload = _Upload(devices, keys, buffers, copies)
    try:
        return await persist(upload.attempt, devices.io_timeout_s, "storage")
    except Unavailable:
        if upload.met_full_device:
            raise _pool_is_full() from None
        raise


class _Upload:
    def __init__(
        self, devices: Devices, keys: Reservation, buffers: Sequence[Bytes], wanted: int
    ) -> None:
        self._devices = devices
        self._keys = keys
        self._wanted = wanted
        self._size_bytes = sum(map(len, buffers))
        self._payload = [*buffers, _PADDING[: -self._size_bytes % BLOCK_BYTES]]
        self._id = ExtentId(keys.new_key())
        self._checksums = block_checksums(self._payload, self._id, 0)
        self._stored: dict[Copy, Device] = {}
        self._refusals: dict[DeviceId, Error] = {}
        self._started = trio.current_time()
        self._tries = 0
        self._full_tries = 0
        self._turn = devices.turn = (devices.turn + 1) % (1 << 32)

    @property
    def met_full_device(self) -> bool:
        return any(isinstance(error, NoSpace) for error in self._refusals.values())

    async def attempt(self) -> Extent:
        devices = self._devices
        await (devices.refresh() if self._tries else devices.prepare())
        self._tries += 1
        self._refusals.clear()
        while targets := self._targets():
            await for_each(self._put, targets, len(targets))
        if len(self._stored) < self._wanted:
            self._accept_fewer_or_raise()
        digest = hashlib.blake2b(self._checksums, digest_size=8).digest()
        return Extent(self._id, self._size_bytes, tuple(self._stored), digest)

    def _targets(self) -> list[Device]:
        missing = self._wanted - len(self._stored)
        if not missing:
            return []
        taken = list(self._stored.values())
        untried = [d for d in self._devices.map.devices if d.id not in self._refusals]
        trusted = [device for device in untried if self._devices.is_trusted(device.id)]
        targets = placement.choose(trusted, missing, self._turn, taken)
        if targets or len(taken) >= min(self._wanted, 2):
            return targets
        up = [device for device in untried if device.state == DeviceState.UP]
        return placement.choose(up, missing, self._turn, taken)

    async def _put(self, device: Device) -> None:
        copy = Copy(self._keys.new_key(), device.id)
        request = Put(device.id, copy.key, self._id, copy.shard, self._checksums)
        try:
            await self._devices.call(device.id, request, payload=self._payload)
        except Error as error:
            self._refusals[device.id] = error.again()  # Its traceback would pin the payload.
        else:
            self._stored[copy] = device

    def _accept_fewer_or_raise(self) -> None:
        nodes = {device.node for device in self._stored.values()}
        full = {d for d, error in self._refusals.items() if isinstance(error, NoSpace)}
        # Nodes that are only away for now, and will have room when they are back.
        away = {
            device.node
            for device in self._devices.map.devices
            if device.node not in nodes
            and device.id not in full
            and device.state != DeviceState.FAILED
            and device.capacity_bytes - device.used_bytes >= self._size_bytes
        }
        if full and len(nodes) + len(away) < self._wanted:
            self._full_tries += 1
            waited_s = trio.current_time() - self._started
            if self._full_tries < 3 or (
                self._devices.map.reclaiming and waited_s < _RECLAIM_WAIT_S
            ):
                raise TryAgain("the pool is full")
            raise _pool_is_full()
        if len(nodes) < min(self._wanted, 2):
            cause = next(map(str, self._refusals.values()), "see `nvstore status`")
            needed = min(self._wanted, 2)
            raise TryAgain(f"a write needs {needed} nodes, and {len(nodes)} took it; {cause}")


def _pool_is_full() -> NoSpace:
    return NoSpace("the storage pool is full; delete files or add devices")
