"""Noticing silence: of storage nodes, which go down, and of clients, whose leases end."""

import contextlib
import math
from functools import partial

import trio

from nvstore.base.errors import TryAgain
from nvstore.protocol.extents import DeviceId, LeaseId
from nvstore.protocol.limits import HEARTBEAT_INTERVAL_S
from nvstore.protocol.nodes import Heartbeat
from nvstore_daemon.meta.clients import LiveClients
from nvstore_daemon.meta.committer import Committer
from nvstore_daemon.meta.db import devices as device_rows
from nvstore_daemon.meta.db import nodes as node_rows
from nvstore_daemon.meta.db.transaction import Transaction
from nvstore_daemon.meta.ops import heartbeats, leases

_DOWN_AFTER_S = 4 * HEARTBEAT_INTERVAL_S
_TICK_S = 0.5
_RETURN_FOR_EACH_S = 0.002
"""A new server gives up on nobody until it has had the time to shake hands with everybody."""


class Liveness:
    def __init__(self, clients: LiveClients) -> None:
        self._clients = clients
        self._nodes: dict[str, float] = {}
        self._devices: dict[DeviceId, float] = {}

    def heard(self, request: Heartbeat) -> None:
        """A daemon sends no more until it is answered, however long a busy server takes."""
        self._note(request, math.inf)

    def answered(self, request: Heartbeat) -> None:
        self._note(request, trio.current_time())

    def _note(self, request: Heartbeat, silent_since: float) -> None:
        self._nodes[request.node] = silent_since
        for report in request.devices:
            self._devices[report.id] = silent_since

    async def run(self, committer: Committer) -> None:
        nodes, devices = await committer.read(_believed_up)
        self._nodes = dict.fromkeys(nodes, trio.current_time()) | self._nodes
        self._devices = dict.fromkeys(devices, trio.current_time()) | self._devices
        await trio.sleep(_RETURN_FOR_EACH_S * (len(devices) + len(self._clients.by_lease)))
        while True:
            before = trio.current_time()
            await trio.sleep(_TICK_S)
            if (paused_s := trio.current_time() - before - _TICK_S) > _TICK_S:
                self._excuse(paused_s)
            with contextlib.suppress(TryAgain):
                await self._check(committer)

    def _excuse(self, paused_s: float) -> None:
        """Nobody could be heard while this process did not run."""
        self._nodes = {node: at + paused_s for node, at in self._nodes.items()}
        self._devices = {device: at + paused_s for device, at in self._devices.items()}
        for client in self._clients.by_lease.values():
            client.heard_at = min(client.heard_at + paused_s, trio.current_time())

    async def _check(self, committer: Committer) -> None:
        overdue = self._clients.overdue()
        limit = trio.current_time() - _DOWN_AFTER_S
        nodes = [node for node, at in self._nodes.items() if at < limit]
        devices = [device for device, at in self._devices.items() if at < limit]
        if nodes or devices or overdue:
            await committer.write(partial(_give_up, nodes=nodes, devices=devices, ended=overdue))
            self._nodes = {node: at for node, at in self._nodes.items() if at >= limit}
            self._devices = {device: at for device, at in self._devices.items() if at >= limit}


def _believed_up(tx: Transaction) -> tuple[list[str], list[DeviceId]]:
    return (
        node_rows.names_up(tx.db),
        device_rows.ids_up(tx.db),
    )


def _give_up(
    tx: Transaction, nodes: list[str], devices: list[DeviceId], ended: list[LeaseId]
) -> None:
    heartbeats.mark_down(tx, nodes, devices)
    leases.end_soon(tx, ended, "stopped answering")
