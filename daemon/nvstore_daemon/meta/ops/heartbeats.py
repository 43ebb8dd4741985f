"""A storage daemon's report, and the orders that tell it what to keep and what to delete."""

import os
from dataclasses import replace

from nvstore.base.errors import InvalidArgument
from nvstore.base.text import printable
from nvstore.protocol.extents import DeviceId, format_device_id
from nvstore.protocol.limits import MAX_HEARTBEAT_KEYS, check_label
from nvstore.protocol.nodes import (
    DeviceMode,
    DeviceOrders,
    DeviceReport,
    DeviceState,
    Drive,
    Heartbeat,
    Orders,
)
from nvstore_daemon.meta.db import backups
from nvstore_daemon.meta.db.database import all_in, one
from nvstore_daemon.meta.db.devices import DEVICES, DeviceRow
from nvstore_daemon.meta.db.leases import Reservations
from nvstore_daemon.meta.db.transaction import Transaction
from nvstore_daemon.meta.ops import alarm


def heartbeat(tx: Transaction, request: Heartbeat) -> Orders:
    """Writes nothing when nothing has changed, so that an idle cluster costs no flushes."""
    addresses = printable(" ".join(request.addresses))
    share = max(1, MAX_HEARTBEAT_KEYS // max(1, len(request.devices)))
    orders, modes = [], set()
    for report in request.devices:
        if report.id <= 0 or len(report.unconfirmed) + len(report.deleted) > 2 * MAX_HEARTBEAT_KEYS:
            raise InvalidArgument("a device report has a bad id or too many keys")
        known = DEVICES.find(tx.db, "id = ?", report.id)
        before, drive = (
            known or DeviceRow(report.id, scrubbed_ns=tx.now_ns),
            report.drive or Drive(),
        )
        orders.append(_orders_for(tx, report, before, share))
        row = replace(
            before,
            node=request.node,
            addresses=addresses,
            path=os.fsencode(report.path),
            state=DeviceState.FAILED if report.problem else DeviceState.UP,
            capacity_bytes=before.capacity_bytes if report.problem else report.capacity_bytes,
            used_bytes=before.used_bytes if report.problem else report.used_bytes,
            problem=printable(report.problem),
            witness=orders[-1].witness,
            host=printable(drive.host[:255]),
            model=printable(drive.model[:255]),
            serial=printable(drive.serial[:255]),
            read_errors=drive.read_errors,
            write_errors=drive.write_errors,
        )
        if row != known:
            DEVICES.save(tx.db, row)
        modes.add(row.mode)
    _register_node(tx, request, addresses, removed=modes == {DeviceMode.REMOVED})
    return Orders(tuple(orders))


def mark_down(tx: Transaction, nodes: list[str], devices: list[DeviceId]) -> None:
    tx.db.run_many("UPDATE nodes SET state = 'down' WHERE name = ?", [(name,) for name in nodes])
    tx.db.run_many(
        "UPDATE devices SET state = 'down', down_since_ns = ? WHERE id = ? AND state = 'up'",
        [(tx.now_ns, device) for device in devices],
    )


def _register_node(tx: Transaction, request: Heartbeat, addresses: str, removed: bool) -> None:
    """Several daemons may be one node. Its row follows one of them for as long as that is up."""
    name = check_label("node", request.node)
    known = one(tx.db, "SELECT rack, addresses, state, version FROM nodes WHERE name = ?", name)
    sibling = "SELECT 1 FROM devices WHERE node = ? AND addresses = ? AND state = 'up' LIMIT 1"
    if known and known[1] != addresses and one(tx.db, sibling, name, known[1]):
        return
    rack = check_label("rack", request.rack) if request.rack else known[0] if known else ""
    row = (rack, addresses, "up", printable(request.version[:64]))
    if known is None and not removed:
        tx.db.run("INSERT INTO nodes VALUES (?, ?, ?, ?, ?, 0)", name, *row)
    elif known and row != known:
        changes = "rack = ?, addresses = ?, state = ?, version = ?"
        tx.db.run(f"UPDATE nodes SET {changes} WHERE name = ?", *row, name)


def _orders_for(tx: Transaction, report: DeviceReport, row: DeviceRow, share: int) -> DeviceOrders:
    if report.witness > row.witness:
        alarm.sound(
            tx, f"device {format_device_id(row.id)} has seen a later state than the database"
        )
    tx.db.run_many(
        "DELETE FROM condemned WHERE device = ? AND key = ?",
        [(report.id, key) for key in report.deleted],
    )
    keep = {  # A condemned copy goes when its turn comes, which a backup may put off.
        key
        for table in ("copies", "condemned")
        for (key,) in all_in(
            tx.db,
            f"SELECT key FROM {table} WHERE device = ? AND key IN",
            report.unconfirmed,
            row.id,
        )
    }
    delete = []
    if not report.problem and not alarm.is_on(tx):
        reservations = Reservations(tx.db, tx.presence.upkeep_keys())
        delete = [k for k in report.unconfirmed if k not in keep and not reservations.is_open(k)]
        condemned = "SELECT key FROM condemned WHERE device = ? AND backup < ? LIMIT ?"
        delete += [key for (key,) in tx.db.all(condemned, row.id, backups.oldest(tx), share)]
    return DeviceOrders(
        report.id,
        max(row.witness, report.witness) + bool(keep or delete),
        tuple(sorted(keep)),
        tuple(dict.fromkeys(delete))[:share],
    )
