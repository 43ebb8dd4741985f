"""One look at the whole cluster, with the rates since the look before."""

import contextlib
import dataclasses
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import trio

from nvstore.base.address import STORAGE_PORT, Address
from nvstore.base.errors import Error
from nvstore.protocol.nodes import (
    Device,
    DeviceMode,
    GetDeviceMap,
    GetStatus,
    ListNodes,
    Node,
    Status,
)
from nvstore.protocol.volumes import ListVolumes, VolumeInfo
from nvstore.protocol.watching import (
    ClientInfo,
    GetActivity,
    GetTraffic,
    ListClients,
    RoundSummary,
    Traffic,
)
from nvstore.rpc.client import Channel, Endpoint
from nvstore.rpc.patience import persist

_META_PATIENCE_S = 2.5
_NODE_PATIENCE_S = 1.0


@dataclass(frozen=True, slots=True)
class Rates:
    requests_per_s: float
    errors_per_s: float
    write_bytes_per_s: float
    read_bytes_per_s: float

    def __add__(self, other: "Rates") -> "Rates":
        return Rates(*map(operator.add, dataclasses.astuple(self), dataclasses.astuple(other)))


@dataclass(frozen=True, slots=True)
class Sample:
    now_ns: int
    status: Status
    meta_rates: Rates | None
    nodes: Sequence[Node]
    node_rates: dict[str, Rates]
    devices: Sequence[Device]
    volumes: Sequence[VolumeInfo]
    clients: Sequence[ClientInfo]
    rounds: Sequence[RoundSummary]


class Sampler:
    def __init__(self, endpoint: Endpoint, nursery: trio.Nursery) -> None:
        self._endpoint = endpoint
        self._nursery = nursery
        self._meta = Channel(endpoint, endpoint.cluster.meta, nursery)
        self._daemons: dict[tuple[str, ...], Channel] = {}
        self._earlier: dict[Channel, tuple[float, Traffic]] = {}

    async def take(self) -> Sample:
        server = f"the metadata server at {', '.join(map(str, self._endpoint.cluster.meta))}"
        call, remedy = self._meta.call, "; check that `nvstored meta` runs there"

        async def ask() -> Sample:
            activity = await call(GetActivity())
            devices = (await call(GetDeviceMap())).devices
            return Sample(
                activity.now_ns,
                await call(GetStatus()),
                None,
                (await call(ListNodes())).nodes,
                {},
                [device for device in devices if device.mode != DeviceMode.REMOVED],
                (await call(ListVolumes())).volumes,
                (await call(ListClients())).clients,
                activity.open_rounds,
            )

        sample = await persist(ask, _META_PATIENCE_S, server, remedy)
        # A renamed daemon's old node seems up for a while, so its devices have the last word.
        daemons = {node.addresses: node.name for node in sample.nodes if node.state == "up"}
        daemons |= {device.addresses: device.node for device in sample.devices if device.is_up}
        async with trio.open_nursery() as nursery:
            for addresses, node in daemons.items():
                nursery.start_soon(self._measure_daemon, node, addresses, sample.node_rates)
        return dataclasses.replace(sample, meta_rates=await self._measure(self._meta))

    async def _measure_daemon(
        self, node: str, addresses: tuple[str, ...], rates: dict[str, Rates]
    ) -> None:
        if addresses not in self._daemons:
            parsed = [Address.parse(text, STORAGE_PORT) for text in addresses]
            self._daemons[addresses] = Channel(self._endpoint, parsed, self._nursery)
        if found := await self._measure(self._daemons[addresses]):
            rates[node] = rates[node] + found if node in rates else found

    async def _measure(self, channel: Channel) -> Rates | None:
        """Return nothing the first time, after a restart, and for a daemon that does not say."""
        with trio.move_on_after(_NODE_PATIENCE_S), contextlib.suppress(Error):
            totals, now = await channel.call(GetTraffic()), trio.current_time()
            then, earlier = self._earlier.get(channel, (now, totals))
            self._earlier[channel] = (now, totals)
            pairs = zip(dataclasses.astuple(totals), dataclasses.astuple(earlier), strict=True)
            gains = [new - old for new, old in pairs]
            if now > then and min(gains) >= 0:
                return Rates(*(gain / (now - then) for gain in gains))
        return None
