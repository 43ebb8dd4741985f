"""Rows about volumes whose layout has changed. `ops.conversions` tells how they are used."""

import enum
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from nvstore.protocol.extents import ExtentId
from nvstore.protocol.layout import Layout
from nvstore.protocol.runs import RUN_ID_BYTES, extent_id
from nvstore_daemon.meta.db.database import Database, all_in, value
from nvstore_daemon.meta.db.rows import Table
from nvstore_daemon.meta.db.volumes import VOLUMES, VolumeRow


class Stage(enum.IntEnum):
    WAITING = 0
    LONG_SLICES = 1
    """Before the others, since cutting a long slice makes ordinary ones."""
    SLICES = 2
    WALKED = 3


@dataclass(slots=True)
class Conversion:
    volume: int
    stage: int = Stage.WAITING.value
    inode: int = 0
    start: int = 0
    died: int = 0
    """With `inode` and `start`, the last row that the walk has passed."""
    done_bytes: int = 0
    left_bytes: int = 0
    """The sum over its marks."""


CONVERSIONS = Table("conversions", Conversion, ("volume",))

_TABLE_OF = {Stage.LONG_SLICES: ("long_slices", "run"), Stage.SLICES: ("slices", "extent")}
_STEP_ROWS = 1024


def changes(db: Database) -> int:
    """How often any volume's layout has changed."""
    return value(db, "SELECT changes FROM layout_changes") or 0


def note_change(db: Database, volume: VolumeRow) -> None:
    """While it still has its old layout."""
    if not db.run("UPDATE layout_changes SET changes = changes + 1"):
        db.run("INSERT INTO layout_changes VALUES (1)")
    row = (volume.id, volume.copies, volume.data_shards, volume.parity_shards)
    db.run("INSERT INTO former_layouts VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING", *row)


def former_layouts(db: Database, volume: int) -> list[Layout]:
    """Those with the fewest copies come first."""
    columns = "copies, data_shards, parity_shards"
    query = f"SELECT {columns} FROM former_layouts WHERE volume = ? ORDER BY {columns}"
    return [Layout(*row) for row in db.all(query, volume)]


def find(db: Database, volume: int) -> Conversion | None:
    return CONVERSIONS.find(db, "volume = ?", volume)


def restart(db: Database, volume: int) -> None:
    """Walk the volume from its beginning. Marks that are there stay."""
    earlier = find(db, volume)
    CONVERSIONS.save(db, Conversion(volume, left_bytes=earlier.left_bytes if earlier else 0))


def walk(db: Database, conversion: Conversion) -> None:
    """Mark what the next rows point at, in the volume and all its snapshots."""
    table, column = _TABLE_OF[Stage(conversion.stage)]
    rows = db.all(
        f"SELECT inode, start, died, {column}, length FROM {table} WHERE volume = ?"
        f" AND (inode, start, died) > (?, ?, ?) ORDER BY inode, start, died LIMIT {_STEP_ROWS}",
        *(conversion.volume, conversion.inode, conversion.start, conversion.died),
    )
    is_last = len(rows) < _STEP_ROWS
    conversion.stage += is_last
    conversion.inode, conversion.start, conversion.died = (0, 0, 0) if is_last else rows[-1][:3]
    _mark(db, conversion, [row[3:] for row in rows])


def mark(db: Database, volume: int, found: Sequence[tuple[bytes, int]]) -> None:
    """Have these extents and runs looked at. Each comes with its bytes, to show progress by."""
    if found:
        _mark(db, find(db, volume) or Conversion(volume, Stage.WALKED.value), found)


def mark_shared(db: Database, volume: int, found: Sequence[tuple[bytes, int]]) -> None:
    """For slices that are made from others: the walk may have passed these, and not yet those."""
    if (conversion := find(db, volume)) and conversion.stage < Stage.WALKED:
        _mark(db, conversion, found)


def _mark(db: Database, conversion: Conversion, found: Sequence[tuple[bytes, int]]) -> None:
    db.run_many(
        "INSERT INTO unconverted VALUES (?, ?, ?) ON CONFLICT (volume, id)"
        " DO UPDATE SET size_bytes = unconverted.size_bytes + excluded.size_bytes",
        [(conversion.volume, *one) for one in found],
    )
    conversion.left_bytes += sum(size_bytes for _, size_bytes in found)
    CONVERSIONS.save(db, conversion)


def unmark(db: Database, conversion: Conversion, marks: Mapping[bytes, int]) -> None:
    """One that has grown since it was read stays: its run may have gained extents."""
    query = "SELECT id, size_bytes FROM unconverted WHERE volume = ? AND id IN"
    found = all_in(db, query, list(marks), conversion.volume)
    sizes = {id: size_bytes for id, size_bytes in found if size_bytes == marks[id]}
    rows = [(conversion.volume, id) for id in sizes]
    db.run_many("DELETE FROM unconverted WHERE volume = ? AND id = ?", rows)
    conversion.left_bytes -= sum(sizes.values())
    conversion.done_bytes += sum(sizes.values())
    CONVERSIONS.save(db, conversion)


def marks_after(db: Database, volume: int, after: bytes, limit: int) -> dict[bytes, int]:
    query = "SELECT id, size_bytes FROM unconverted WHERE volume = ? AND id > ? ORDER BY id LIMIT ?"
    return dict(db.all(query, volume, after, limit))


def forget(db: Database, volume: int) -> None:
    db.run("DELETE FROM conversions WHERE volume = ?", volume)


def forget_layouts(db: Database, volume: int) -> None:
    db.run("DELETE FROM former_layouts WHERE volume = ?", volume)


def note_sharers(db: Database, pairs: Collection[tuple[int, int]]) -> None:
    """Each is a volume, and a sharer that keeps some of its extents stronger than it needs them."""
    db.run_many(
        "INSERT INTO stronger_sharers SELECT id, ? FROM volumes WHERE id = ? AND state <> 'purging'"
        " ON CONFLICT DO NOTHING",
        sorted(pairs),
    )


def is_held_back(db: Database, volume: int) -> bool:
    return bool(value(db, "SELECT 1 FROM stronger_sharers WHERE volume = ? LIMIT 1", volume))


def take_held_back_by(db: Database, sharer: int) -> list[int]:
    rows = db.all("SELECT volume FROM stronger_sharers WHERE sharer = ?", sharer)
    db.run("DELETE FROM stronger_sharers WHERE sharer = ?", sharer)
    return [volume for (volume,) in rows]


def users_of(db: Database, ids: Collection[ExtentId]) -> dict[ExtentId, list[VolumeRow]]:
    """The volumes that use each extent, or are being cloned from one that does, strongest first.

    Every clone adds its own rows, so this has no bound, and is not for the committer.
    """
    users: dict[ExtentId, set[int]] = defaultdict(set)
    query = "SELECT DISTINCT extent, volume FROM slices WHERE extent IN"
    for id, volume in all_in(db, query, sorted(ids)):
        users[id].add(volume)
    in_runs = sorted({id[:RUN_ID_BYTES] for id in ids})
    query = "SELECT DISTINCT run, first_extent, stop_extent, volume FROM long_slices WHERE run IN"
    for run, first, stop, volume in all_in(db, query, in_runs):
        for number in range(first, stop):
            users[extent_id(run, number)].add(volume)
    for clone, source in db.all("SELECT volume, source FROM jobs WHERE kind = 'clone'"):
        for own in users.values():
            if source in own:
                own.add(clone)
    named = set[int]().union(*users.values())
    found = (VOLUMES.find(db, "id = ? AND state <> 'purging'", id) for id in sorted(named))
    ranked = sorted(filter(None, found), key=lambda volume: volume.layout.strength, reverse=True)
    return {id: [volume for volume in ranked if volume.id in users[id]] for id in ids}


def in_order(db: Database) -> list[Conversion]:
    return CONVERSIONS.select(db, "TRUE ORDER BY volume")
