"""A storage daemon's report, and the orders that tell it what to keep and what to delete."""

import os
from dataclasses import dataclass, replace

from nvstore.base.errors import InvalidArgument
from nvstore.base.text import printable
from nvstore.protocol.extents import DeviceId
from nvstore.protocol.limits import MAX_HEARTBEAT_KEYS, check_label
from nvstore.protocol.nodes import DeviceOrders, DeviceReport, DeviceState, Heartbeat, Orders
from nvstore_daemon.meta.db.database import all_in, one
from nvstore_daemon.meta.db.leases import Reservations
from nvstore_daemon.meta.db.rows import Table
from nvstore_daemon.meta.db.transaction import Transaction
from nvstore_daemon.meta.ops import alarm


@dataclass(frozen=True, slots=True)
class DeviceRow:
    id: DeviceId
    node: str
    addresses: str
    path: bytes
    state: str
    capacity_bytes: int
    used_bytes: int
    problem: str
    witness: int


DEVICES = Table("devices", DeviceRow, ("id",))


def heartbeat(tx: Transaction, request: Heartbeat) -> Orders:
    """Writes nothing when nothing has changed, so that an idle cluster costs no flushes."""
    addresses = printable(" ".join(request.addresses))
    _register_node(tx, request, addresses)
    share = max(1, MAX_HEARTBEAT_KEYS // max(1, len(request.devices)))
    orders = []
    for report in request.devices:
        if report.id <= 0 or len(report.unconfirmed) + len(report.deleted) > 2 * MAX_HEARTBEAT_KEYS:
            raise InvalidArgument("a device report has a bad id or too many keys")
        known = DEVICES.find(tx.db, "id = ?", report.id)
        witness = known.witness if known else 0
        orders.append(_orders_for(tx, report, witness, share))
        row = DeviceRow(
            report.id,
            request.node,
            addresses,
            os.fsencode(report.path),
            DeviceState.FAILED if report.problem else DeviceState.UP,
            report.capacity_bytes,
            report.used_bytes,
            printable(report.problem),
            orders[-1].witness,
        )
        if known and report.problem:
            row = replace(row, capacity_bytes=known.capacity_bytes, used_bytes=known.used_bytes)
        if row != known:
            DEVICES.save(tx.db, row)
    return Orders(tuple(orders))


def mark_down(tx: Transaction, nodes: list[str], devices: list[DeviceId]) -> None:
    tx.db.run_many("UPDATE nodes SET state = 'down' WHERE name = ?", [(name,) for name in nodes])
    tx.db.run_many(
        "UPDATE devices SET state = 'down' WHERE id = ? AND state = 'up'",
        [(device,) for device in devices],
    )


def _register_node(tx: Transaction, request: Heartbeat, addresses: str) -> None:
    name = check_label("node", request.node)
    known = one(tx.db, "SELECT rack, addresses, state, version FROM nodes WHERE name = ?", name)
    rack = check_label("rack", request.rack) if request.rack else known[0] if known else ""
    row = (rack, addresses, "up", printable(request.version[:64]))
    if row != known:
        tx.db.run("DELETE FROM nodes WHERE name = ?", name)
        tx.db.run("INSERT INTO nodes VALUES (?, ?, ?, ?, ?)", name, *row)


def _orders_for(tx: Transaction, report: DeviceReport, witness: int, share: int) -> DeviceOrders:
    if report.witness > witness:
        alarm.sound(tx, report.id)
    tx.db.run_many(
        "DELETE FROM condemned WHERE device = ? AND key = ?",
        [(report.id, key) for key in report.deleted],
    )
    committed = "SELECT key FROM copies WHERE device = ? AND key IN"
    keep = {key for (key,) in all_in(tx.db, committed, report.unconfirmed, report.id)}
    delete = []
    if not report.problem and not alarm.is_on(tx):
        reservations = Reservations(tx.db)
        delete = [k for k in report.unconfirmed if k not in keep and not reservations.is_open(k)]
        condemned = "SELECT key FROM condemned WHERE device = ? LIMIT ?"
        delete += [key for (key,) in tx.db.all(condemned, report.id, share)]
    return DeviceOrders(
        report.id,
        max(witness, report.witness) + bool(keep or delete),
        tuple(sorted(keep)),
        tuple(dict.fromkeys(delete))[:share],
    )
