"""The cluster's nodes, devices and health."""

import os

from nvstore.base.errors import AlreadyExists
from nvstore.protocol.extents import format_device_id
from nvstore.protocol.limits import check_label
from nvstore.protocol.nodes import (
    AddNode,
    Device,
    DeviceMap,
    DeviceState,
    GetDeviceMap,
    GetStatus,
    ListNodes,
    Node,
    Nodes,
    ReportDamage,
    Status,
)
from nvstore.protocol.request import Done
from nvstore_daemon.meta.db import volumes
from nvstore_daemon.meta.db.database import value
from nvstore_daemon.meta.db.schema import LIVE
from nvstore_daemon.meta.db.transaction import Transaction
from nvstore_daemon.meta.ops import holds

_RECLAIMING = f"""
SELECT EXISTS (SELECT 1 FROM released)
    OR EXISTS (SELECT 1 FROM jobs WHERE kind IN ('purge', 'sweep'))
    OR EXISTS (SELECT 1 FROM devices WHERE state = 'up'
               AND EXISTS (SELECT 1 FROM condemned WHERE device = devices.id))
    OR EXISTS (SELECT 1 FROM volumes WHERE state = 'ready' AND EXISTS (
               SELECT 1 FROM orphans WHERE volume = volumes.id AND died = {LIVE}
               AND {holds.UNHELD.format(row="orphans")}))
"""

_ENDANGERED = """
SELECT count(*), coalesce(sum(CASE WHEN readable = 0 THEN 1 ELSE 0 END), 0) FROM (
    SELECT (SELECT count(*) FROM copies JOIN devices ON devices.id = device
            WHERE copies.extent = suspects.extent AND damaged = 0 AND state = 'up') AS readable
    FROM (SELECT extent FROM copies WHERE device IN (SELECT id FROM devices WHERE state <> 'up')
          UNION SELECT extent FROM copies WHERE damaged = 1
          UNION SELECT id FROM extents WHERE short = 1) AS suspects) AS counted
"""


def add_node(tx: Transaction, request: AddNode) -> Done:
    name = check_label("node", request.name)
    rack = request.rack and check_label("rack", request.rack)
    if not tx.db.run(
        "INSERT INTO nodes VALUES (?, ?, '', 'new', '') ON CONFLICT DO NOTHING", name, rack
    ):
        raise AlreadyExists(f"node '{name}' already exists; see `nvstore node list`")
    return Done()


def list_nodes(tx: Transaction, request: ListNodes) -> Nodes:
    rows = tx.db.all("SELECT name, rack, addresses, state, version FROM nodes ORDER BY name")
    return Nodes(tuple(Node(row[0], row[1], tuple(row[2].split()), *row[3:]) for row in rows))


def get_device_map(tx: Transaction, request: GetDeviceMap) -> DeviceMap:
    return DeviceMap(_devices(tx), bool(value(tx.db, _RECLAIMING)))


def report_damage(tx: Transaction, request: ReportDamage) -> Done:
    tx.db.run(
        "UPDATE copies SET damaged = 1 WHERE device IN (SELECT id FROM devices) AND key = ?",
        request.key,
    )
    return Done()


def get_status(tx: Transaction, request: GetStatus) -> Status:
    devices, nodes = _devices(tx), list_nodes(tx, ListNodes()).nodes
    up = [device for device in devices if device.state == DeviceState.UP]
    cluster_id, alarm = tx.db.all("SELECT id, alarm FROM cluster")[0]
    degraded, unavailable = tx.db.all(_ENDANGERED)[0]
    volume_count, most_copies = tx.db.all(
        f"SELECT count(*), coalesce(max(copies), 1) FROM volumes WHERE {volumes.NOT_DELETED}"
    )[0]
    down_nodes = [node.name for node in nodes if node.state == "down"]
    problems = [alarm] if alarm else []
    problems += [f"node {name} is down" for name in down_nodes]
    problems += [
        f"device {format_device_id(device.id)} on {device.node}: {device.problem or 'down'}"
        for device in devices
        if device.state != DeviceState.UP and device.node not in down_nodes
    ]
    if degraded > unavailable:
        problems.append(f"{degraded - unavailable} extents have fewer copies than they should")
    if unavailable:
        problems.append(f"{unavailable} extents have no readable copy")
    writable = len({device.node for device in up}) >= min(most_copies, 2)
    if not writable:
        problems.append("too few storage nodes are up to accept writes")
    return Status(
        cluster_id=cluster_id.hex(),
        health="unavailable" if unavailable or not writable else "degraded" if problems else "ok",
        problems=tuple(problems),
        capacity_bytes=sum(device.capacity_bytes for device in devices),
        used_bytes=sum(device.used_bytes for device in devices),
        degraded_extents=degraded,
        unavailable_extents=unavailable,
        nodes_up=sum(node.state == "up" for node in nodes),
        nodes=len(nodes),
        devices_up=len(up),
        devices=len(devices),
        volumes=volume_count,
        clients=value(tx.db, "SELECT count(*) FROM leases WHERE volume <> 0"),
    )


def _devices(tx: Transaction) -> tuple[Device, ...]:
    rows = tx.db.all(
        "SELECT id, node, rack, devices.addresses, path, devices.state, capacity_bytes,"
        " used_bytes, problem FROM devices JOIN nodes ON name = node ORDER BY node, path, id"
    )
    return tuple(
        Device(id, node, rack, tuple(addresses.split()), os.fsdecode(path), *others)
        for id, node, rack, addresses, path, *others in rows
    )
