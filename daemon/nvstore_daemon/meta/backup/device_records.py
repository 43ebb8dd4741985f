"""Which backups and ledgers each device holds, and reading and writing them.

The devices are the only record of this. A database that has been restored, or lost, knows nothing
of the backups that were taken after it.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Protocol, TypeVar

import trio

from nvstore.base.buffers import Bytes
from nvstore.base.checksum import BLOCK_BYTES, block_checksums
from nvstore.base.errors import CopyMissing, Corrupt, Error, Unsupported
from nvstore.base.tasks import for_each
from nvstore.protocol.extents import DeviceId, ExtentId, Get, Put, digest_of
from nvstore.protocol.request import Request
from nvstore.protocol.upkeep import Check, Expected, ListBackupKeys
from nvstore_daemon.meta.backup import records
from nvstore_daemon.meta.backup.records import Name, RecordKind

R = TypeVar("R")

_LISTINGS_AT_ONCE = 32
_ASK_AGAIN_S = 30.0


class Daemons(Protocol):
    async def call(
        self,
        device_id: DeviceId,
        request: Request[R],
        payload: Sequence[Bytes] = (),
        into: Sequence[memoryview] = (),
    ) -> R: ...


class DeviceRecords:
    def __init__(self, daemons: Daemons) -> None:
        self.held: dict[DeviceId, dict[Name, int]] = {}
        """The size in blocks of all that each device was found to hold."""
        self.too_old: dict[DeviceId, float] = {}
        """When their daemons proved to be of a release that reports these keys as garbage."""
        self._daemons = daemons
        self._last_number = 0

    async def survey(self, up: Collection[DeviceId]) -> dict[DeviceId, Error]:
        """Ask the devices that are new or back, and return those that did not answer."""
        failures = {}
        self.held = {device: names for device, names in self.held.items() if device in up}
        stale_at = trio.current_time() - _ASK_AGAIN_S

        async def ask(device: DeviceId) -> None:
            try:
                reply = await self._daemons.call(device, ListBackupKeys(device))
            except Unsupported:
                self.too_old[device] = trio.current_time()
            except Error as error:
                failures[device] = error
            else:
                self.too_old.pop(device, None)
                names = {Name.of(one.key): one.size_blocks for one in reply.copies}
                self.held[device] = names | self.held.get(device, {})
                self._last_number = max([self._last_number, *(name.number for name in names)])

        unknown = [
            d for d in up if d not in self.held and self.too_old.get(d, stale_at) <= stale_at
        ]
        await for_each(ask, unknown, min(len(unknown), _LISTINGS_AT_ONCE))
        return failures

    def new_number(self, now_ns: int) -> int:
        """The clock orders it after those on devices that are down."""
        self._last_number = max(now_ns, self._last_number + 1)
        return self._last_number

    def names(self, kind: RecordKind) -> list[Name]:
        """Newest first."""
        found = {name for names in self.held.values() for name in names if name.kind == kind}
        return sorted(found, reverse=True)

    def holders(self, *wanted: Name) -> list[DeviceId]:
        return [d for d, names in self.held.items() if all(name in names for name in wanted)]

    async def read(self, name: Name, check: Callable[[bytes], object] = len) -> bytes:
        """Try every device that holds it, until `check` raises no Error of what one has."""
        failure: Error = CopyMissing("no device that is up holds all of it")
        for device, size_blocks in [(d, self.held[d][name]) for d in self.holders(name)]:
            blocks = memoryview(bytearray(size_blocks * BLOCK_BYTES))
            request = Get(device, name.key, 0, size_blocks, upkeep=True)
            try:
                reply = await self._daemons.call(device, request, into=[blocks])
                if reply.checksums != block_checksums([blocks], name.key, 0):
                    raise Corrupt("a block of it is damaged on every device")
                check(content := records.unframe(blocks))
                return content
            except Error as error:
                failure = error
        raise failure

    async def write(
        self, name: Name, content: bytes, devices: Iterable[DeviceId]
    ) -> dict[DeviceId, Error]:
        """Return the devices that did not store it durably, or could not read it back."""
        blocks, failures = records.frame(content), {}
        extent, size_blocks = ExtentId(name.key), len(blocks) // BLOCK_BYTES
        checksums = block_checksums([blocks], extent, 0)
        expected = Expected(name.key, extent, 0, size_blocks, digest_of(checksums))

        async def put(device: DeviceId) -> None:
            try:
                request = Put(device, name.key, extent, 0, checksums, upkeep=True)
                await self._daemons.call(device, request, payload=[blocks])
                if (await self._daemons.call(device, Check(device, (expected,), True))).damage:
                    raise Corrupt("a device does not read back what was written to it")
            except Error as error:
                failures[device] = error.again()
                self.held.pop(device, None)  # It may hold it all the same: ask again.
            else:
                if device in self.held:
                    self.held[device][name] = size_blocks

        listed = list(devices)
        await for_each(put, listed, len(listed))
        return failures
