"""Storage nodes and devices as the metadata server knows them, and their heartbeats."""

import enum

from nvstore.protocol.codec import record
from nvstore.protocol.extents import DeviceId, Key
from nvstore.protocol.request import Access, Done, Effect, Request, request


class DeviceState(enum.StrEnum):
    UP = "up"
    DOWN = "down"
    FAILED = "failed"


@record
class Device:
    id: DeviceId
    node: str
    rack: str
    addresses: tuple[str, ...]
    path: str
    state: str
    capacity_bytes: int
    used_bytes: int
    problem: str = ""


@record
class DeviceMap:
    devices: tuple[Device, ...]
    reclaiming: bool = False
    """Deleted data still holds space that will soon be free."""


@request(10, Access.ANY)
class GetDeviceMap(Request[DeviceMap]):
    pass


@record
class DeviceReport:
    id: DeviceId
    path: str
    capacity_bytes: int
    """What clients can fill: without the index log and the headroom."""
    used_bytes: int
    witness: int
    """The highest `DeviceOrders.witness` that the device has stored, or 0."""
    problem: str = ""
    """Why the device has failed. Empty while it works."""
    unconfirmed: tuple[Key, ...] = ()
    """Stored keys that no orders have yet told the daemon to keep."""
    deleted: tuple[Key, ...] = ()
    """Keys from earlier orders that are now durably gone, or were never there."""


@record
class DeviceOrders:
    """An unconfirmed key that is in neither list may yet be committed: ask again later."""

    id: DeviceId
    witness: int
    """To be stored before anything is deleted. It exposes a database that has gone back."""
    keep: tuple[Key, ...] = ()
    delete: tuple[Key, ...] = ()


@record
class Orders:
    devices: tuple[DeviceOrders, ...]


@request(11, Access.NODE, Effect.REPEATABLE)
class Heartbeat(Request[Orders]):
    """Registers the node and its devices if they are new. Devices left out go down."""

    node: str
    rack: str
    addresses: tuple[str, ...]
    version: str
    devices: tuple[DeviceReport, ...]


@record
class Node:
    name: str
    rack: str
    addresses: tuple[str, ...]
    state: str
    """`up`, `down`, or `new` until its first heartbeat."""
    version: str


@record
class Nodes:
    nodes: tuple[Node, ...]


@request(12, Access.ADMIN, Effect.ONCE)
class AddNode(Request[Done]):
    name: str
    rack: str = ""


@request(13, Access.ADMIN)
class ListNodes(Request[Nodes]):
    pass


@record
class Status:
    cluster_id: str
    health: str
    """`ok`, `degraded` or `unavailable`."""
    problems: tuple[str, ...]
    capacity_bytes: int
    used_bytes: int
    degraded_extents: int
    unavailable_extents: int
    nodes_up: int
    nodes: int
    devices_up: int
    devices: int
    volumes: int
    clients: int


@request(14, Access.ADMIN)
class GetStatus(Request[Status]):
    pass


@request(15, Access.READ, Effect.REPEATABLE)
class ReportDamage(Request[Done]):
    """A reader found this copy missing or not matching its checksums."""

    key: Key
