"""Capacity that is kept for one volume, and that the others' commits must leave free."""

import math

from nvstore.base.errors import NoSpace, TryAgain
from nvstore.base.units import format_size
from nvstore.protocol.layout import Layout
from nvstore_daemon.meta.db import devices, reclaiming
from nvstore_daemon.meta.db import volumes as volume_rows
from nvstore_daemon.meta.db.events import Written
from nvstore_daemon.meta.db.transaction import Transaction
from nvstore_daemon.meta.db.volumes import VolumeRow

CONVERSION_MARGIN = 0.03
"""The share of the pool that a change of layout leaves for clients."""


def read_ahead(tx: Transaction) -> None:
    volume_rows.read_ahead_any_reserving(tx.db)


def check_write(tx: Transaction, size_bytes: int) -> None:
    if not volume_rows.any_reserving(tx.db):
        return
    volume = tx.volume
    if volume.used_bytes + size_bytes <= volume.reserved_bytes:
        return
    spare_bytes, kept_bytes = _spare(tx, volume, size_bytes)
    if spare_bytes >= 0 or not kept_bytes:
        tx.announce(Written(math.ceil(size_bytes * volume.layout.overhead)))
        return
    # That estimate errs on the high side, and so is no ground for an error.
    freeing_bytes = reclaiming.device_bytes(tx, volume.layout.overhead)
    if spare_bytes + tx.presence.unreported_bytes() + freeing_bytes >= 0:
        raise TryAgain("the pool is close to what is reserved for other volumes")
    raise NoSpace("the rest of the pool is reserved for other volumes; delete files or add devices")


def check_reservation(tx: Transaction, volume: VolumeRow, reserved_bytes: int) -> None:
    spare_bytes, _ = _spare(tx, volume, 0)
    most_bytes = volume.used_bytes + max(0, int(spare_bytes / volume.layout.overhead))
    if reserved_bytes > max(most_bytes, volume.reserved_bytes):
        raise NoSpace(
            f"the pool can keep {format_size(most_bytes)} for volume '{volume.name}';"
            " reserve less, delete files or add devices"
        )


def check_layout(tx: Transaction, volume: VolumeRow, layout: Layout) -> None:
    """It counts no snapshots. If those do not fit as well, the conversion waits."""
    old_bytes = volume.used_bytes * volume.layout.overhead
    more_bytes = math.ceil(
        max(volume.used_bytes, volume.reserved_bytes) * layout.overhead - old_bytes
    )
    margin_bytes = int(CONVERSION_MARGIN * devices.pool_bytes(tx)[0])
    spare_bytes = max(0, _spare(tx, volume, 0)[0] - margin_bytes)
    if layout.overhead > volume.layout.overhead and more_bytes > spare_bytes:
        raise NoSpace(
            f"with {layout}, volume '{volume.name}' takes {format_size(more_bytes)} more, and the"
            f" pool can spare {format_size(spare_bytes)}; delete files or add devices"
        )


def unreserved_bytes(tx: Transaction) -> int:
    """Return the device bytes that nobody uses or has reserved."""
    capacity, used = devices.pool_bytes(tx)
    reserving = volume_rows.reserving(tx.db)
    return math.floor(capacity - used - tx.presence.unreported_bytes() - _kept_bytes(reserving))


def _kept_bytes(volumes: list[VolumeRow]) -> float:
    return sum(max(0, v.reserved_bytes - v.used_bytes) * v.layout.overhead for v in volumes)


def _spare(tx: Transaction, own: VolumeRow, more_bytes: int) -> tuple[int, int]:
    """Return the device bytes that nobody uses or has reserved, and those that others have."""
    capacity, used = devices.pool_bytes(tx)
    kept = _kept_bytes(volume_rows.others(tx.db, own.id))
    # Devices report a second late, so what has been committed since then counts too.
    used += tx.presence.unreported_bytes()
    used += math.ceil(more_bytes * own.layout.overhead)
    return math.floor(capacity - used - kept), math.ceil(kept)
