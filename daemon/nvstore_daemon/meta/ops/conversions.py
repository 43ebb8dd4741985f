"""Changing a volume's layout in place.

The volume's row changes at once. Upkeep then walks its slices, those of its snapshots included, and
marks each extent or run that they point at. A marked extent is stored again **under its own id**,
and one transaction swaps its shape and its copies. So no slice changes, however many snapshots and
clones have one. To a reader with an old map, it is as if each copy had been moved. A backup needs
the old copies, as it does after compaction: adoption takes no shard of another layout.

An extent gets the layout of the strongest volume that uses it. Finding those has no bound, so it is
done beside the committer, and the swap checks only that no layout has changed since. That is
enough, because a volume comes to share an extent only as a clone, with its source's layout.

The walk is one pass, so whatever could get behind it leaves a mark of its own:

    a writer that has not heard     its commit is accepted in any layout that the volume has had
    a range that is shared          `mark_shared`
    a clone made meanwhile          gets a walk of its own
    compaction                      the walk waits for plans that are older than the change

Invariant: an extent's copies are given up only for a whole set that has been read back, in a
layout at least as strong as that of every volume that uses it.
"""

from dataclasses import dataclass, field

from nvstore.base.errors import InvalidArgument, Misplaced, TryAgain
from nvstore.protocol.extents import KEY_BYTES, Extent, ExtentId
from nvstore.protocol.layout import Layout
from nvstore.protocol.runs import MAX_RUN_EXTENTS, extent_id
from nvstore.protocol.volumes import VolumeState
from nvstore_daemon.meta.db import conversions, devices, extents, migrations, repointings, volumes
from nvstore_daemon.meta.db.conversions import Conversion, Stage
from nvstore_daemon.meta.db.events import LayoutChanged, Written
from nvstore_daemon.meta.db.extents import ExtentRow
from nvstore_daemon.meta.db.transaction import Transaction
from nvstore_daemon.meta.db.volumes import VOLUMES, VolumeRow
from nvstore_daemon.meta.ops import admission, reservations

_PAGE_EXTENTS = 256
_PURGED_MARKS = 1024


@dataclass(frozen=True, slots=True)
class Work:
    mark: bytes
    stored: ExtentRow
    layout: Layout
    """The one for this extent, which is not coded if the extent is small."""


@dataclass(slots=True)
class ConversionPage:
    changes: int
    marks: dict[bytes, int] = field(default_factory=dict)
    put_off: set[bytes] = field(default_factory=set)
    work: list[Work] = field(default_factory=list)
    sharers: set[tuple[int, int]] = field(default_factory=set)
    is_last: bool = True


def require_nodes(tx: Transaction, layout: Layout) -> None:
    nodes = len({device.node for device in devices.load(tx) if device.is_in_pool})
    if layout.width <= nodes:
        return
    lack = f"a volume of {layout} needs {layout.width} storage nodes, and the cluster has {nodes}"
    awaited = devices.nodes_without_any(tx)
    if layout.width <= nodes + len(awaited):  # A script can be quicker than a first heartbeat.
        raise TryAgain(f"{lack}; start the daemon of node '{awaited[0]}'")
    raise InvalidArgument(
        f"{lack}; add nodes or ask for fewer {'shards' if layout.parity_shards else 'copies'}"
    )


def begin(tx: Transaction, volume: VolumeRow, layout: Layout) -> None:
    """The caller saves the volume."""
    require_nodes(tx, layout)
    # Taking back a change that is under way needs little room, since little may have changed.
    is_under_way = conversions.find(tx.db, volume.id) is not None
    if not (is_under_way and layout in conversions.former_layouts(tx.db, volume.id)):
        reservations.check_layout(tx, volume, layout)
    migrations.shut_out_for_good(tx.db, "layouts")
    conversions.note_change(tx.db, volume)
    volume.copies = layout.copies
    volume.data_shards, volume.parity_shards = layout.data_shards, layout.parity_shards
    conversions.restart(tx.db, volume.id)
    tx.announce(LayoutChanged(volume.id, layout))


def inherit(tx: Transaction, clone: int, source: int) -> None:
    """A clone has its source's layout, which not all of their extents may have."""
    if conversions.find(tx.db, source) or conversions.is_held_back(tx.db, source):
        conversions.restart(tx.db, clone)


def let_go(tx: Transaction, volume: int) -> None:
    """It is being purged, and no longer keeps what it shares strong."""
    conversions.forget_layouts(tx.db, volume)
    for other in conversions.take_held_back_by(tx.db, volume):
        conversions.restart(tx.db, other)


def under_way(tx: Transaction) -> list[tuple[Conversion, VolumeRow | None]]:
    found = conversions.in_order(tx.db)
    return [(one, VOLUMES.get(tx.db, one.volume)) for one in found]


def share_done(conversion: Conversion, volume: VolumeRow) -> float:
    total = conversion.done_bytes + conversion.left_bytes
    if conversion.stage < Stage.WALKED:
        total = max(total, volume.used_bytes)
    return min(0.99, conversion.done_bytes / max(total, 1))


def step(tx: Transaction, volume_id: int) -> bool:
    """Walk on, or end the conversion if nothing is left. Return whether it did either."""
    if (conversion := conversions.find(tx.db, volume_id)) is None:
        return False
    volume = volumes.if_unpurged(tx.db, volume_id)
    if volume is None:
        if marks := conversions.marks_after(tx.db, volume_id, b"", _PURGED_MARKS):
            conversions.unmark(tx.db, conversion, marks)
            return True
    elif volume.state in (VolumeState.CLONING, VolumeState.RESTORING):
        return False
    elif conversion.stage == Stage.WAITING:
        if repointings.has_any(tx.db):
            return False
        conversion.stage += 1
    if volume and conversion.stage < Stage.WALKED:
        conversions.walk(tx.db, conversion)
    elif conversions.marks_after(tx.db, volume_id, b"", 1):
        return False
    else:
        conversions.forget(tx.db, volume_id)
    return True


def look(tx: Transaction, volume: int, after: bytes) -> ConversionPage:
    """Return what the next marks ask for. This is not for the committer."""
    page, marks = ConversionPage(conversions.changes(tx.db)), dict[ExtentId, bytes]()
    for mark, size_bytes in conversions.marks_after(tx.db, volume, after, _PAGE_EXTENTS).items():
        page.marks[mark] = size_bytes
        if len(mark) == KEY_BYTES:
            marks.setdefault(ExtentId(mark), mark)  # Its run sorts first, and may have it already.
        else:
            marks.update((extent_id(mark, number), mark) for number in range(MAX_RUN_EXTENTS))
        if len(marks) >= _PAGE_EXTENTS or len(page.marks) == _PAGE_EXTENTS:
            page.is_last = False
            break
    found = extents.load_stored(tx.db, marks)
    ids = [one.extent.id for one in found]
    users = conversions.users_of(tx.db, ids)
    # Not all who will use compaction's new extent point at it yet.
    planned = repointings.planned_among(tx.db, ids)
    for stored in found:
        id, size_bytes = stored.extent.id, stored.extent.size_bytes
        if id in planned:
            page.put_off.add(marks[id])
        elif users[id]:
            first, *others = users[id]
            page.sharers.update((one.id, first.id) for one in others if one.layout != first.layout)
            if (layout := first.layout.for_size(size_bytes)) != stored.layout:
                page.work.append(Work(marks[id], stored, layout))
    return page


def swap(tx: Transaction, old: Extent, new: Extent, layout: Layout, changes: int) -> None:
    """Give an extent its new copies, which are durable and have been read back."""
    assert (new.id, new.size_bytes) == (old.id, old.size_bytes)
    if conversions.changes(tx.db) != changes:
        raise Misplaced("a layout changed while the extent was stored again")
    found = extents.load_stored(tx.db, [old.id])
    if not found or set(found[0].extent.copies) != set(old.copies):
        raise Misplaced("the extent changed while it was stored again")
    if len(new.copies) < layout.width or found[0].damaged & {copy.key for copy in new.copies}:
        raise Misplaced("too few nodes have a good copy of an extent")
    places = admission.Places(tx, (copy.device for copy in new.copies), layout)
    places.judge_extent(new)
    extents.reshape(tx, old, new, short=new.id in places.crowded)
    tx.announce(Written(len({*new.copies} - {*old.copies}) * new.shard_bytes))


def settle(tx: Transaction, volume_id: int, page: ConversionPage) -> None:
    """Drop the marks of what needs no more, unless a later change may have other needs."""
    conversion = conversions.find(tx.db, volume_id)
    if conversion is None or conversions.changes(tx.db) != page.changes:
        return
    done = {id: size_bytes for id, size_bytes in page.marks.items() if id not in page.put_off}
    conversions.unmark(tx.db, conversion, done)
    conversions.note_sharers(tx.db, page.sharers)
    if (volume := VOLUMES.get(tx.db, volume_id)) and volume.parity_shards:
        extents.offer_for_coding(tx, [ExtentId(id) for id in done if len(id) == KEY_BYTES])
