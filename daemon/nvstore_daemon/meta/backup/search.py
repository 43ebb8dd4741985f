"""Finding the backups on the devices, with nothing but the cluster file.

That file names no storage node. But every storage daemon keeps calling the metadata server's
address, and its heartbeat says where it listens. So this stands in for the server, and lets them
call. To them and to clients it is still an outage, but for one request: it unlocks encrypted
devices, since the backups may be on those.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

import trio

from nvstore.base.address import Address
from nvstore.base.buffers import Bytes
from nvstore.base.errors import Busy, DeviceFailed, Error, NotFound, Unreachable
from nvstore.protocol.device_keys import UnlockDevice, Unlocked
from nvstore.protocol.extents import DeviceId, format_device_id
from nvstore.protocol.nodes import DaemonAddress, Heartbeat
from nvstore.protocol.request import REQUESTS, Request
from nvstore.rpc.client import Channel, Endpoint
from nvstore.rpc.connections import channel_to
from nvstore.rpc.gate import Pass
from nvstore.rpc.server import Call, Server
from nvstore_daemon.meta.backup import ledger, records
from nvstore_daemon.meta.backup.device_records import DeviceRecords
from nvstore_daemon.meta.backup.records import BackupManifest, Ledger, Name, RecordKind
from nvstore_daemon.meta.ops import wrapping

R = TypeVar("R")

_GREETING_S = 2.0
_LULL_S = 2.5
"""A daemon that cannot reach the server tries again every second."""
_LONGEST_WAIT_S = 15.0
"""One whose packets went to a dead host has to time out first."""
_RECOVERY_S = 120.0
"""How much longer to wait for devices that have got their keys, and are not in heartbeats yet."""
_REQUEST_S = 30.0
_OUTAGE = "the metadata is being restored"


class _UnknownTokens(Mapping[int, Pass]):
    """Their holders are hung up on, and keep trying. To be told "no such token" would end them."""

    def __getitem__(self, token: int) -> Pass:
        raise Unreachable(_OUTAGE)

    def __iter__(self) -> Iterator[int]:
        return iter(())

    def __len__(self) -> int:
        return 0


class _AnyNode:
    """A node's key follows from the cluster's, and one that was removed can forge no backup."""

    server_secret = b""

    def is_revoked(self, credential: int) -> bool:
        return False


class Search:
    def __init__(self, endpoint: Endpoint, nursery: trio.Nursery) -> None:
        self.on_devices = DeviceRecords(self)
        self.locked: dict[DeviceId, str] = {}
        """Why each has not got its key."""
        self._endpoint = endpoint
        self._recovering: set[DeviceId] = set()
        self._nursery = nursery
        self._callers: dict[DeviceId, Heartbeat] = {}
        self._last_newcomer_at = 0.0
        self._channels: dict[DaemonAddress, Channel] = {}

    @property
    def nodes(self) -> set[str]:
        """Those that have said what they hold."""
        return {self._callers[device].node for device in self.on_devices.held}

    async def run(self, listen: Address) -> None:
        """Return once the nodes that the newest backup knew have answered, or will not."""
        handlers = dict.fromkeys(REQUESTS.values(), self._hear)
        server = Server(self._endpoint, handlers, passes=_UnknownTokens(), members=_AnyNode())
        self._nursery.start_soon(server.serve, await self._endpoint.network.listen(listen))
        give_up_at = trio.current_time() + _LONGEST_WAIT_S
        while True:
            await trio.sleep(0.25)
            if self._recovering and trio.current_time() < give_up_at + _RECOVERY_S:
                continue
            failures = await self.on_devices.survey(list(self._callers))
            if trio.current_time() > give_up_at:
                break
            if trio.current_time() - self._last_newcomer_at > _LULL_S and await self._has_all():
                break
        if self.locked and not self.on_devices.names(RecordKind.MANIFEST):
            raise NotFound(f"no backup can be read, and {min(self.locked.values())}")
        if not self._callers:
            addresses = " or ".join(map(str, self._endpoint.cluster.meta))
            raise NotFound(
                f"no storage daemon has called {listen}; start them, and run this on the host that"
                f" they reach as {addresses}, with their cluster file"
            )
        if not self.on_devices.names(RecordKind.MANIFEST):
            cause = "".join(f"; {error}" for error in list(failures.values())[:1])
            raise NotFound(
                f"there is no backup on the {len(self.nodes)} nodes that answered; start the other"
                f" storage daemons, or restore a file{cause}"
            )

    async def manifest(self, name: Name) -> BackupManifest:
        opened = partial(records.open_manifest, keys=self._endpoint.cluster.keys)
        return opened(await self.on_devices.read(name, opened))

    async def ledger(self) -> Ledger:
        known, keys = Ledger(), self._endpoint.cluster.keys
        for name in self.on_devices.names(RecordKind.LEDGER):
            known = ledger.merge(await ledger.read_ledger(self.on_devices, name, keys), known)
        return known

    async def download(self, name: Name, manifest: BackupManifest, path: Path) -> None:
        """Each piece comes from whichever device has it intact."""
        with path.open("wb") as file:
            for piece in name.pieces:
                opened = partial(records.open_piece, secret=manifest.secret, name=piece)
                file.write(opened(await self.on_devices.read(piece, opened)))

    async def call(
        self,
        device_id: DeviceId,
        request: Request[R],
        payload: Sequence[Bytes] = (),
        into: Sequence[memoryview] = (),
    ) -> R:
        caller = self._callers[device_id]
        if (daemon := (caller.addresses, caller.credential)) not in self._channels:
            self._channels[daemon] = channel_to(daemon, self._endpoint, self._nursery)
        with trio.move_on_after(_REQUEST_S):
            return await self._channels[daemon].call(request, payload=payload, into=into)
        raise Unreachable(f"node {caller.node} does not answer")

    async def require_no_server(self) -> None:
        channel = Channel(self._endpoint, self._endpoint.cluster.meta, self._nursery)
        with trio.move_on_after(_GREETING_S), contextlib.suppress(Unreachable):
            await channel.local_host()
            raise Busy("a metadata server of this cluster is running; stop it first")

    async def _hear(self, call: Call, request: object) -> object:
        if isinstance(request, UnlockDevice) and request.wrapped_key:
            try:
                return self._unlock(request, call.peer.credential)
            except DeviceFailed as error:  # The restored database may be able to.
                cause = f"device {format_device_id(request.device)} is locked: {error}"
                self.locked[request.device] = cause
        if isinstance(request, Heartbeat) and request.credential == call.peer.credential:
            for report in request.devices:
                self._recovering.discard(report.id)
                if report.id not in self._callers and not report.problem:
                    self._callers[report.id] = request
                    self._last_newcomer_at = trio.current_time()
        raise Unreachable(_OUTAGE)

    def _unlock(self, request: UnlockDevice, credential: int) -> Unlocked:
        """With no database to say whose a device is, it is the node's that last unlocked it."""
        keys = wrapping.wrapping_keys(self._endpoint.cluster.keys)
        plain = wrapping.unwrap(keys, request.device, request.wrapped_key)
        if credential not in (0, plain.credential):
            raise DeviceFailed("it was last served by another node; put it back there")
        self.locked.pop(request.device, None)
        self._recovering.add(request.device)
        return Unlocked(plain.key, request.wrapped_key)

    async def _has_all(self) -> bool:
        for name in self.on_devices.names(RecordKind.MANIFEST):
            with contextlib.suppress(Error):
                return self.nodes.issuperset((await self.manifest(name)).nodes)
        return False
