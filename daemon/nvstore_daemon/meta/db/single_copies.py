"""Which volumes use data that is stored only once, on given devices.

Such data is unreadable whenever its device is away. Whoever made a volume with one copy chose that,
so it is that volume's trouble and not the cluster's.
"""

from collections.abc import Collection

from nvstore.protocol.extents import DeviceId
from nvstore.protocol.runs import RUN_ID_BYTES
from nvstore_daemon.meta.db import runs
from nvstore_daemon.meta.db.database import Database, marks
from nvstore_daemon.meta.db.volumes import NOT_DELETED, VOLUMES, VolumeRow

_OF_COPIES = (
    "SELECT DISTINCT volume FROM copies CROSS JOIN extents CROSS JOIN {table}"
    " WHERE {where} AND extents.id = copies.extent AND wanted_copies = 1 AND {uses}"
)
_USES = {
    "slices": "slices.extent = extents.id",
    "long_slices": f"run = substr(extents.id, 1, {RUN_ID_BYTES})",
}
_RUNS = (
    "SELECT DISTINCT id FROM run_devices CROSS JOIN runs WHERE {where} AND id = run AND width = 1"
)
_OF_RUN = (
    "SELECT volume FROM long_slices WHERE run = ?"
    " UNION SELECT volume FROM slices WHERE extent >= ? AND extent <= ?"
)
_DEVICES_AT_ONCE = 512


def users(db: Database, devices: Collection[DeviceId], or_damaged: bool = False) -> list[VolumeRow]:
    """In order of name. A volume that uses any part of a run counts as using all of it."""
    found, ids = _using_copies(db, "damaged = 1") if or_damaged else set(), sorted(devices)
    for start in range(0, len(ids), _DEVICES_AT_ONCE):
        some = ids[start : start + _DEVICES_AT_ONCE]
        where = f"device IN ({marks(len(some))})"
        found |= _using_copies(db, where, *some)
        for (run,) in db.all(_RUNS.format(where=where), *some):
            found.update(volume for (volume,) in db.all(_OF_RUN, run, *runs.id_range(run)))
    volumes = (VOLUMES.find(db, f"id = ? AND {NOT_DELETED}", id) for id in found)
    return sorted(filter(None, volumes), key=lambda volume: volume.name)


def _using_copies(db: Database, where: str, *parameters: object) -> set[int]:
    queries = (_OF_COPIES.format(table=name, where=where, uses=on) for name, on in _USES.items())
    return {volume for query in queries for (volume,) in db.all(query, *parameters)}
