"""The client's picture of the devices, and its connections to their daemons."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import trio

from nvstore.base.buffers import Budget, BufferPool, Bytes
from nvstore.base.errors import DeviceFailed, Error, IncompatibleVersion, Unreachable, WrongKey
from nvstore.base.units import MIB, format_duration
from nvstore.extents import placement
from nvstore.extents.hedging import Hedger
from nvstore.extents.read_queues import ReadQueues
from nvstore.extents.throttle import Throttle
from nvstore.protocol import device_map
from nvstore.protocol.extents import Copy, DeviceId, Extent, Key, format_device_id
from nvstore.protocol.nodes import Device, DeviceMap, GetDeviceMap, ReportDamage
from nvstore.protocol.request import Request
from nvstore.rpc.client import Endpoint
from nvstore.rpc.connections import Connections

R = TypeVar("R")

_MAP_LIFE_S = 2.0
_MAP_LIFE_FOR_EACH_S = 0.06
"""A larger cluster has more clients, so each keeps its map longer."""
_MAP_REST_S = 0.1
_MAP_REST_FOR_EACH_S = 0.002
"""When a device fails, all of them ask again and again. They are spread over this too."""
_GRANT_S = 60.0
_BORROWED_GRANT_S = 300.0
"""Or up to twice this, so that a job's ranks do not all ask at once."""
_REQUEST_S = 30.0
"""A device that takes longer over one extent is treated as dead, though its daemon answers."""
_FIRST_SUSPICION_S = 1.0
_LONGEST_SUSPICION_S = 60.0
_SLOW_S = 2.0
"""Reads avoid a device for this long after a hedge has beaten it."""
_CODING_BYTES = 32 * MIB
_BATCH_BYTES = 64 * MIB
_REMEMBERED_KEYS = 4096
_LEAST_READS, _READS_FOR_EACH, _MOST_READS = 8, 4, 48
_SLOW, UNTRUSTED = 3, 4
"""Costs of reading from a device. Lower ones are its distance."""


class Meta(Protocol):
    io_timeout_s: float

    async def call(self, request: Request[R]) -> R: ...


@dataclass(frozen=True, slots=True)
class _Suspicion:
    until: float
    length_s: float


class Devices:
    def __init__(
        self,
        endpoint: Endpoint,
        meta: Meta,
        nursery: trio.Nursery,
        for_upkeep: bool = False,
        connections: Connections | None = None,
    ) -> None:
        """It makes connections of its own, unless it is given some to share."""
        self.map = DeviceMap(())
        self.is_limited = False
        self.by_id: dict[DeviceId, Device] = {}
        self.io_timeout_s = meta.io_timeout_s
        self.turn = self._phase = endpoint.system.random_id() % (1 << 20)
        """Counts extents from a random start, so that clients do not stripe in step."""
        self.for_upkeep = for_upkeep
        self._throttle = Throttle(meta.call)
        self.hedger = Hedger(nursery)
        self.parity_buffers = BufferPool(_CODING_BYTES)
        self.decode_buffers = BufferPool(_CODING_BYTES)
        self.batch_buffers = BufferPool(_BATCH_BYTES // 2)
        self.batches_in_flight = Budget(_BATCH_BYTES)
        self._distances: dict[DeviceId, int] = {}
        self._ranks: dict[DeviceId, tuple[int, int]] = {}
        """Kept until a device gets worse, none will do, or the map is fetched again."""
        self._slow_until: dict[DeviceId, float] = {}
        self._endpoint = endpoint
        self._meta = meta
        self._nursery = nursery
        self._connections = connections or Connections(endpoint, nursery)
        self._table: placement.PlacementTable | None = None
        self._suspects: dict[DeviceId, _Suspicion] = {}
        self.reported: dict[Key, float] = {}
        """Copies found missing or damaged, and when the server was last told of each."""
        self._fetched_at = float("-inf")
        self._life_s = _MAP_LIFE_S
        self._grant_s = _GRANT_S
        self._borrowed = False
        self._fetching = trio.Lock()
        self._fetch_queued = False
        self.queues = ReadQueues(endpoint, self, nursery)

    def borrow(self, lent: DeviceMap) -> None:
        """Start with a map that another process has just fetched.

        A job's ranks are too many to poll, so only trouble or an old grant has it fetched again.
        """
        self._borrowed = True
        self._grant_s = _BORROWED_GRANT_S * (1 + self._phase % 1024 / 1024)
        self._take(lent)

    async def await_new_map(self) -> None:
        """Return with a map that was fetched after this call began."""
        began_at = trio.current_time()
        await trio.sleep_until(self._fetched_at + self._rest_s)
        await self._fetch_unless_since(began_at)

    async def refresh(self, max_age_s: float | None = None) -> None:
        """Fetch the map, unless that has only just been done."""
        max_age_s = self._rest_s if max_age_s is None else max_age_s
        await self._fetch_unless_since(trio.current_time() - max_age_s)

    @property
    def _rest_s(self) -> float:
        spread = 1 + self._phase % 1024 / 1024
        return _MAP_REST_S + len(self.by_id) * _MAP_REST_FOR_EACH_S * spread

    async def _fetch_unless_since(self, moment: float) -> None:
        async with self._fetching:
            if self._fetched_at <= moment:
                reply = await self._meta.call(GetDeviceMap(self.map.version))
                self._take(device_map.updated(self.map, reply))

    def _take(self, fresh: DeviceMap) -> None:
        self.map, self._table = fresh, None
        self.is_limited = bool(fresh.bytes_per_s or fresh.operations_per_s)
        self.by_id = {device.id: device for device in self.map.devices}
        self._distances = self._measure_distances()
        self._forget_ranks()
        self._life_s = max(_MAP_LIFE_S, len(self.by_id) * _MAP_LIFE_FOR_EACH_S)
        self._fetched_at = trio.current_time()

    async def prepare(self, size_bytes: int = 0, operations: int = 0, writes: bool = False) -> None:
        """Wait for the volume's limits to allow this much, and for the first map.

        An old map still serves while a new one is fetched, unless its grant may have expired.
        A writer waits for one of that age too, since it says how the volume is to be written.
        """
        age_s = trio.current_time() - self._fetched_at
        if not self.by_id or ((writes or self.map.grant) and age_s > self._grant_s):
            await self.refresh()
        elif age_s > self._life_s:
            self.refresh_if_old()
        if operations and self.is_limited:
            await self._throttle.spend(self.map, size_bytes, operations)

    def refresh_if_old(self) -> None:
        is_old = trio.current_time() - self._fetched_at > self._life_s
        if is_old and not (self._fetch_queued or self._borrowed):
            self._fetch_queued = True
            self._nursery.start_soon(self._refresh_quietly)

    async def reads_at_once(self) -> int:
        """How many extents to read at a time: enough to keep all devices busy, within a bound."""
        await self.prepare()
        return min(max(_LEAST_READS, _READS_FOR_EACH * len(self.by_id)), _MOST_READS)

    @property
    def table(self) -> placement.PlacementTable:
        """Of the devices that take copies."""
        if self._table is None:
            self._table = placement.PlacementTable(d for d in self.map.devices if d.takes_copies)
        return self._table

    def place_by(self, table: placement.PlacementTable) -> None:
        """Use it in place of the map's own, until the map is fetched again."""
        self._table = table

    def suspects(self) -> list[DeviceId]:
        now = trio.current_time()
        return [device for device, suspicion in self._suspects.items() if suspicion.until >= now]

    def is_trusted(self, device_id: DeviceId) -> bool:
        device, suspicion = self.by_id.get(device_id), self._suspects.get(device_id)
        if device is None or not device.is_up:
            return False
        return suspicion is None or suspicion.until < trio.current_time()

    def is_quick(self, copy: Copy) -> bool:
        return self.cost(copy) < _SLOW

    def note_slow(self, device_id: DeviceId) -> None:
        self._slow_until[device_id] = trio.current_time() + _SLOW_S
        self._forget_ranks()

    def in_order(self, extent: Extent, shard: int | None = None) -> list[Copy]:
        """Return the copies of a shard, or all, with the best to read first."""
        copies = [copy for copy in extent.copies if shard in (None, copy.shard)]
        if len(copies) < 2:
            return copies
        # Each client starts at its own copy of each extent, so that many readers spread over them.
        first = (self.turn + hash(int.from_bytes(extent.id))) % len(copies)
        return sorted(copies[first:] + copies[:first], key=self.cost)

    def cost(self, copy: Copy) -> int:
        cost = self.device_cost(copy.device)
        return max(cost, _SLOW) if copy.key in self.reported else cost

    def device_cost(self, device_id: DeviceId) -> int:
        if not self.is_trusted(device_id):
            return UNTRUSTED
        slow = device_id in self._slow_until and self._slow_until[device_id] > trio.current_time()
        return _SLOW if slow else self._distances[device_id]

    def best_for_batch(self, extent: Extent, shard: int) -> Copy | None:
        """Each client prefers devices in one order, so its batches find neighbouring blocks."""
        best, best_rank = None, (_SLOW, 0)
        for copy in extent.copies:
            if (rank := self._ranks.get(device := copy.device)) is None:
                rank = self._ranks[device] = (self.device_cost(device), self.preference(device))
            if rank < best_rank and copy.shard == shard and copy.key not in self.reported:
                best, best_rank = copy, rank
        if best is None:
            self._ranks.clear()
        return best

    def rank(self, device_id: DeviceId) -> int | None:
        """For read queues: the order of `best_for_batch` as one number, or None to avoid it.

        Borrowers get none. A job's ranks are too many to have a second connection to each daemon.
        """
        if self._borrowed or (cost := self.device_cost(device_id)) >= _SLOW:
            return None
        return cost << 16 | self.preference(device_id)

    def preference(self, device_id: DeviceId) -> int:
        """Orders devices that cost the same, differently for each client."""
        return device_id * (self.turn | 1) % 1009

    def describe(self, device_id: DeviceId) -> str:
        device = self.by_id.get(device_id)
        return f"device {format_device_id(device_id)}" + (f" on {device.node}" if device else "")

    async def call(
        self,
        device_id: DeviceId,
        request: Request[R],
        payload: Sequence[Bytes] = (),
        into: Sequence[memoryview] = (),
    ) -> R:
        """Raise Unreachable for whatever may pass, and DeviceFailed for what will not."""
        device = self.by_id.get(device_id)
        if device and device.is_gone:
            fate = f"has failed: {device.problem}" if device.problem else "was removed"
            raise DeviceFailed(f"{self.describe(device_id)} {fate}")
        cause, started = "it is not in the device map", trio.current_time()
        if device is not None:
            cause = f"no answer within {_REQUEST_S:g} s"
            try:
                with trio.CancelScope(deadline=started + _REQUEST_S):
                    reply = await self._connections.call_storage(
                        device.daemon, request, payload, into
                    )
                    self._suspects.pop(device_id, None)
                    return reply
            except (Unreachable, DeviceFailed, WrongKey, IncompatibleVersion) as error:
                cause = str(error)
        self._suspect(device_id, trio.current_time() - started)
        if device and device.down_s > self.io_timeout_s and not self.for_upkeep:
            away = format_duration(device.down_s)
            raise DeviceFailed(f"{self.describe(device_id)} has been down for {away}: {cause}")
        raise Unreachable(f"{self.describe(device_id)}: {cause}")

    def report_damage(self, key: Key) -> None:
        if trio.current_time() - self.reported.get(key, float("-inf")) > _REQUEST_S:
            if len(self.reported) >= _REMEMBERED_KEYS:
                del self.reported[next(iter(self.reported))]
            self.reported[key] = trio.current_time()
            self._nursery.start_soon(self._report, key)

    def _forget_ranks(self) -> None:
        self._ranks.clear()
        self.queues.routes.clear()

    def _measure_distances(self) -> dict[DeviceId, int]:
        """0 on this host, 1 in its rack, 2 elsewhere."""
        host, devices = self._endpoint.system.host_name(), self.map.devices
        rack = self._endpoint.cluster.rack or next((d.rack for d in devices if d.host == host), "")
        return {d.id: 0 if d.host == host else 1 if rack and d.rack == rack else 2 for d in devices}

    def _suspect(self, device_id: DeviceId, wasted_s: float) -> None:
        """Avoid the device for a time that grows with what trying it has cost."""
        earlier = self._suspects.get(device_id)
        length_s = max(_FIRST_SUSPICION_S, 2 * wasted_s)
        if earlier and wasted_s > _FIRST_SUSPICION_S:
            length_s = min(max(length_s, 2 * earlier.length_s), _LONGEST_SUSPICION_S)
        self._suspects[device_id] = _Suspicion(trio.current_time() + length_s, length_s)
        self._forget_ranks()

    async def _refresh_quietly(self) -> None:
        with contextlib.suppress(Error):
            await self.refresh()
        self._fetch_queued = False

    async def _report(self, key: Key) -> None:
        with contextlib.suppress(Error):
            await self._meta.call(ReportDamage(key))
