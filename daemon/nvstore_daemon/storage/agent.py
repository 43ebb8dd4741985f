"""The daemon's side of heartbeats: reporting what it holds, and carrying out orders."""

import contextlib
import logging
from dataclasses import replace

import trio

from nvstore.base import sealing
from nvstore.base.address import Address
from nvstore.base.cluster_file import KEY_BYTES
from nvstore.base.errors import DeviceFailed, Error
from nvstore.base.node_keys import fingerprint
from nvstore.base.version import VERSION
from nvstore.protocol.extents import Key, format_device_id
from nvstore.protocol.key_sets import KeySet, keys_in
from nvstore.protocol.limits import HEARTBEAT_INTERVAL_S, MAX_HEARTBEAT_KEYS
from nvstore.protocol.nodes import DeviceOrders, DeviceReport, Drive, Heartbeat, Orders
from nvstore.rpc.client import Channel, Endpoint
from nvstore_daemon.storage.config import WILDCARD_HOSTS, StorageConfig
from nvstore_daemon.storage.confirmations import Confirmations
from nvstore_daemon.storage.devices import LocalDevices
from nvstore_daemon.storage.store import Store
from nvstore_daemon.storage.tenants import TenantAccess

log = logging.getLogger(__name__)

_SHORTEST_INTERVAL_S = 0.05
_GRID_NS = 62_500_000


def until_next_heartbeat_s(now_ns: int) -> float:
    """Daemons keep to a grid on the wall clock, so that the server wakes once for dozens."""
    return HEARTBEAT_INTERVAL_S - now_ns % _GRID_NS / 1e9


class _Ledger:
    """What the server has yet to hear or decide about one device."""

    def __init__(self, store: Store, phase: float) -> None:
        self.store = store
        self.confirmations = Confirmations(self._is_held, phase)
        self.deleted: dict[KeySet, None] = {}
        self.obeying = False
        self._asked: list[KeySet] = []
        """A heartbeat that fails leaves them to the next."""

    def report(self, most_asked: int, most_deleted: int, in_sets: bool) -> DeviceReport:
        store, now_s = self.store, trio.current_time()
        self.confirmations.add(store.new_keys)
        store.new_keys.clear()
        if store.needs_inventory or self.confirmations.wants_inventory(now_s):
            store.needs_inventory = False
            self.confirmations.begin_inventory(reversed(list(store.keys)))
        if not self._asked and not store.problem:
            self._asked = self.confirmations.questions(now_s, most_asked, in_sets)
        return DeviceReport(
            store.id,
            store.name,
            store.capacity_bytes,
            store.used_bytes,
            store.witness,
            store.problem,
            () if in_sets else tuple(key for one in self._asked for key in keys_in(one)),
            tuple(self.deleted)[:most_deleted],
            unconfirmed_sets=tuple(self._asked) if in_sets else (),
        )

    def settle(self, report: DeviceReport, orders: DeviceOrders) -> bool:
        """Return whether a backlog is moving."""
        self.confirmations.settle(self._asked, orders.keep, orders.delete)
        self._asked = []
        for key_set in report.deleted:
            del self.deleted[key_set]
        return self.confirmations.has_backlog or bool(self.deleted)

    def _is_held(self, key: Key) -> bool:
        """The server does not know the keys of its backups, and would have them deleted."""
        return key in self.store.keys and key not in self.store.backup_keys


class Agent:
    def __init__(
        self,
        config: StorageConfig,
        endpoint: Endpoint,
        devices: LocalDevices,
        tenants: TenantAccess,
        meta: Channel,
        port: int,
    ) -> None:
        self._config = config
        self._endpoint = endpoint
        self._devices = devices
        self._tenants = tenants
        self._meta = meta
        self._port = port
        self._ledgers: list[_Ledger] = []
        self._server_takes_sets = False
        self._hurry = trio.Event()
        self._state = ""
        self._problems: set[str] = set()
        self._reported_requests = 0

    async def run(self) -> None:
        """Run until cancelled, through any outage of the metadata server."""
        async with trio.open_nursery() as nursery:
            retry_s = _SHORTEST_INTERVAL_S
            while True:
                self._hurry = trio.Event()
                now_ns = self._endpoint.system.now_ns()
                due_at = trio.current_time() + until_next_heartbeat_s(now_ns)
                try:
                    await self._beat(nursery)
                except Error as error:
                    self._announce(logging.WARNING, f"heartbeats are failing: {error}")
                    await trio.sleep(retry_s)
                    retry_s = min(2 * retry_s, HEARTBEAT_INTERVAL_S)
                else:
                    self._announce(logging.INFO, "the metadata server accepts heartbeats")
                    retry_s = _SHORTEST_INTERVAL_S
                    await trio.sleep(_SHORTEST_INTERVAL_S)
                    with trio.move_on_at(due_at):
                        await self._hurry.wait()

    async def _beat(self, nursery: trio.Nursery) -> None:
        addresses = await self._addresses()
        self._follow_devices()
        reports, room = [], MAX_HEARTBEAT_KEYS
        for ledger in self._ledgers:
            most_asked = MAX_HEARTBEAT_KEYS // len(self._ledgers)
            reports.append(ledger.report(most_asked, room, self._server_takes_sets))
            room -= len(reports[-1].deleted)
        node, rack = self._config.node, self._config.rack
        described = tuple(map(self._with_drive, (*reports, *self._devices.refused.values())))
        busy = self._reported_requests != self._devices.client_requests
        self._reported_requests = self._devices.client_requests
        beat = Heartbeat(node, rack, addresses, VERSION, described, busy, self._tenants.version)
        own = self._endpoint.credentials.current()
        reply = await self._meta.call(
            replace(
                beat,
                metrics=self._metrics_address(addresses),
                peers_version=self._tenants.peers_version,
                joined_ns=own.joined_ns,
                fingerprint=fingerprint(own.keys) if own.joined_ns else b"",
            )
        )
        self._devices.wrapping = reply.wrapping
        self._tenants.learn(reply)
        await self._heed(reply)
        self._server_takes_sets = bool(reply.device_count)
        by_device = {orders.id: orders for orders in reply.devices}
        for ledger, report in zip(self._ledgers, reports, strict=True):
            orders = by_device.get(report.id, DeviceOrders(report.id, witness=0))
            ledger.confirmations.note_cluster(reply.device_count, len(self._ledgers))
            if ledger.settle(report, orders):
                self._hurry.set()
            # In a task of its own, so that a hung device cannot take its whole node down. Orders
            # that find the device busy come again, because nothing acknowledges them.
            if not ledger.obeying:
                ledger.obeying = True
                nursery.start_soon(self._obey, ledger, orders)

    async def _heed(self, reply: Orders) -> None:
        """What only a joined node is told."""
        problems = {
            f"device {device} is another node's, and is not used; if the drive was moved here, run"
            f" `nvstore device assign {device} {self._config.node}`"
            for device in map(format_device_id, reply.foreign)
        }
        if reply.sealed_keys:
            credentials = self._endpoint.credentials
            keys = sealing.unseal(credentials.current().keys, reply.sealed_keys)
            try:
                await self._endpoint.system.run_blocking(
                    credentials.store_keys, keys[:KEY_BYTES], keys[KEY_BYTES:]
                )
            except OSError as error:
                cause = str(error) if isinstance(error, Error) else error.strerror
                problems.add(f"cannot store the new key in {credentials.current().path}: {cause}")
        for problem in sorted(problems - self._problems):
            log.error("%s", problem)
        self._problems = problems

    def _follow_devices(self) -> None:
        """Devices come and go while the daemon runs."""
        stores, kept = self._devices.stores, {ledger.store: ledger for ledger in self._ledgers}
        phase = min(stores, default=0) % 1024 / 1024
        self._ledgers = [kept.get(store) or _Ledger(store, phase) for store in stores.values()]

    def _with_drive(self, report: DeviceReport) -> DeviceReport:
        store = self._devices.stores.get(report.id)
        errors = (store.read_errors, store.write_errors) if store else (0, 0)
        failing = store is not None and store.read_health.is_failing
        model, serial = self._devices.drives.get(report.path, ("", ""))
        drive = Drive(self._endpoint.system.host_name(), model, serial, *errors, failing)
        return replace(report, drive=drive)

    async def _obey(self, ledger: _Ledger, orders: DeviceOrders) -> None:
        with contextlib.suppress(DeviceFailed):
            keys = (key for one in orders.delete for key in keys_in(one))
            await ledger.store.delete(keys, orders.witness)
            if orders.delete:
                ledger.deleted.update(dict.fromkeys(orders.delete))
                self._hurry.set()
        ledger.obeying = False

    async def _addresses(self) -> tuple[str, ...]:
        if advertised := self._config.advertise:
            return tuple(str(Address(each.host, each.port or self._port)) for each in advertised)
        host = self._config.listen.host
        if host in WILDCARD_HOSTS:
            host = await self._meta.local_host()
        return (str(Address(host, self._port)),)

    def _metrics_address(self, addresses: tuple[str, ...]) -> str:
        if (metrics := self._config.metrics) and metrics.host in WILDCARD_HOSTS:
            metrics = Address(Address.parse(addresses[0]).host, metrics.port)
        return str(metrics or "")

    def _announce(self, level: int, state: str) -> None:
        if state != self._state:
            self._state = state
            log.log(level, "%s", state)
