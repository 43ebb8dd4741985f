"""What clients and storage daemons say to the metadata server, without the rest of their work.

The clock and the connection are passed in, so that tests/test_load.py can run these beside the
real ones in the simulation, and hold them to the same requests.
"""

import itertools
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from nvstore.base.checksum import BLOCK_BYTES
from nvstore.base.errors import TryAgain, Unreachable
from nvstore.base.version import VERSION
from nvstore.fs.lease import pause_before_returning_s, quiet_renewal_s
from nvstore.protocol.coordinated import ReportRank, Standing
from nvstore.protocol.extents import Blocks, DeviceId, Get, Key, Put, PutMany
from nvstore.protocol.frames import RequestOrigin
from nvstore.protocol.key_sets import PREFIX_BYTES, KeySet, keys_in
from nvstore.protocol.leases import OpenLease, Renew
from nvstore.protocol.limits import (
    DEFAULT_IO_TIMEOUT_S,
    HEARTBEAT_INTERVAL_S,
    MAX_HEARTBEAT_KEYS,
    RENEW_INTERVAL_S,
)
from nvstore.protocol.nodes import DeviceReport, Drive, Heartbeat
from nvstore.protocol.request import Done
from nvstore.protocol.upkeep import BackupCopy, BackupKeys, Check, Checked, ListBackupKeys
from nvstore_daemon.storage.agent import until_next_heartbeat_s
from nvstore_daemon.storage.confirmations import Confirmations

DRIVE_BYTES = 15 << 40
STAND_IN_PID = 1 << 22
"""No process has it."""

_FULL_BYTES = DRIVE_BYTES * 9 // 10
_RETRY_S = 0.25
_SHORTEST_BEAT_S = 0.05


@dataclass(frozen=True)
class Surroundings:
    call: Callable[..., Awaitable[Any]]
    """Like `Channel.call`."""
    sleep: Callable[[float], Awaitable[None]]
    now: Callable[[], float]
    now_ns: Callable[[], int]
    """The wall clock."""
    random: Random


class Client:
    """A process that has a volume open. A mount that is `in_use` keeps its right to cache."""

    def __init__(self, around: Surroundings, volume: str, host: str, mount: bool = False) -> None:
        self.has_begun = self.in_use = False
        self._around = around
        who = (volume, "", host, STAND_IN_PID, VERSION, DEFAULT_IO_TIMEOUT_S)
        self._terms = OpenLease(*who, mount, mount=host * mount, heeds_staging=mount)

    async def run(self) -> None:
        around = self._around
        while not self.has_begun:
            try:
                origin = RequestOrigin((await around.call(self._terms)).lease)
                self.has_begun = True
            except Unreachable:
                await around.sleep(_RETRY_S)
        acknowledged, heard_at = 0, around.now()
        while True:
            wait_s = RENEW_INTERVAL_S if self.in_use else quiet_renewal_s(DEFAULT_IO_TIMEOUT_S)
            try:
                acknowledged = (await around.call(Renew(acknowledged, wait_s), origin)).stamp
                heard_at = around.now()
            except Unreachable:
                margin_s = heard_at + DEFAULT_IO_TIMEOUT_S - around.now()
                luck = around.random.random()
                await around.sleep(pause_before_returning_s(margin_s, luck, self._terms.caches))


class Daemon:
    """It has one drive, which is nine tenths full. Of the bytes it keeps only those of backups."""

    def __init__(self, around: Surroundings, device: int, node: str, rack: str, at: str) -> None:
        self.has_begun = False
        self.device = DeviceId(device)
        self.unconfirmed: dict[bytes, set[int]] = {}
        """By prefix, as in a `KeySet`."""
        self._around = around
        self._place = (node, rack, (at,))
        self._drive = Drive(node, "A model of NVMe drive", f"serial{device:016x}")
        self._witness = self._passes_version = 0
        self._busy = False
        self._confirmations = Confirmations(lambda _: True, device % 1024 / 1024)
        self._asked: list[KeySet] = []
        self._deleted: tuple[KeySet, ...] = ()
        self._backups: dict[Key, tuple[bytes, bytes]] = {}

    def store(self, key_sets: Iterable[bytes]) -> None:
        self._busy = True
        for one in key_sets:
            self._confirmations.add(keys_in(one))
            self.unconfirmed.setdefault(one[:PREFIX_BYTES], set()).update(one[PREFIX_BYTES:])

    async def take_inventory(self, key_sets: Sequence[bytes], after_s: float) -> None:
        await self._around.sleep(after_s)
        self._confirmations.begin_inventory(_endless(key_sets))

    async def run(self) -> None:
        around, retry_s = self._around, _SHORTEST_BEAT_S
        while True:
            due_at = around.now() + until_next_heartbeat_s(around.now_ns())
            try:
                hurry = await self._beat()
            except (Unreachable, TryAgain):
                await around.sleep(retry_s)
                retry_s = min(2 * retry_s, HEARTBEAT_INTERVAL_S)
            else:
                self.has_begun, retry_s = True, _SHORTEST_BEAT_S
                await around.sleep(max(_SHORTEST_BEAT_S, 0 if hurry else due_at - around.now()))

    async def answer(self, request: object, payload: bytes) -> tuple[object, bytes]:
        match request:
            case Check(copies=copies, bytes_per_s=rate):
                await self._around.sleep(rate and sum(one.cost_bytes for one in copies) / rate)
                return Checked(()), b""
            case Put(upkeep=True):
                self._backups[request.key] = (request.checksums, payload)
            case Put() | PutMany():
                self.store(put.key for put in getattr(request, "puts", [request]))
            case Get():
                checksums, payload = self._backups[request.key]
                return Blocks(checksums), payload
            case ListBackupKeys():
                sizes = (
                    (key, len(held) // BLOCK_BYTES) for key, (_, held) in self._backups.items()
                )
                return BackupKeys(tuple(itertools.starmap(BackupCopy, sizes))), b""
            case ReportRank():
                return Standing(), b""
            case _:
                raise AssertionError(f"a daemon was asked {request}")
        return Done(), b""

    async def _beat(self) -> bool:
        """Return whether a backlog is moving."""
        confirmations = self._confirmations
        self._asked = self._asked or confirmations.questions(self._around.now(), MAX_HEARTBEAT_KEYS)
        report = DeviceReport(
            *(self.device, "/dev/nvme0n1", DRIVE_BYTES, _FULL_BYTES, self._witness),
            deleted=self._deleted,
            drive=self._drive,
            unconfirmed_sets=tuple(self._asked),
        )
        busy, self._busy = self._busy, False
        reply = await self._around.call(
            Heartbeat(*self._place, VERSION, (report,), busy, self._passes_version)
        )
        (orders,) = reply.devices
        confirmations.note_cluster(reply.device_count, 1)
        confirmations.settle(self._asked, orders.keep, orders.delete)
        self._asked, self._deleted, self._witness = [], orders.delete, orders.witness
        for one in orders.delete:
            assert one in self._backups, "a copy that was committed is to be deleted"
            del self._backups[one]
        for one in orders.keep:
            if left := self.unconfirmed.pop(one[:PREFIX_BYTES], set()) - set(one[PREFIX_BYTES:]):
                self.unconfirmed[one[:PREFIX_BYTES]] = left
        if reply.passes is not None:
            self._passes_version = reply.passes_version
        return confirmations.has_backlog or bool(self._deleted)


def between_inventory_pages_s(key_sets: Sequence[bytes], devices: int) -> int:
    trial = Confirmations(lambda _: True, 0)
    trial.note_cluster(devices, 1)
    trial.begin_inventory(_endless(key_sets))
    trial.questions(0, MAX_HEARTBEAT_KEYS)
    return next(s for s in range(1, 86400) if trial.questions(s, MAX_HEARTBEAT_KEYS))


def _endless(key_sets: Sequence[bytes]) -> Iterator[Key]:
    """A full drive's inventory outlasts any benchmark."""
    return (key for one in itertools.cycle(key_sets) for key in keys_in(one))
