"""Applying a page of differences to a mirror's live rows.

Clearing the ranges that a page replaces may be too much for one transaction. It then goes in
steps, after which those ranges are as in neither snapshot. If the pass dies there, its next try
may get another page, which leaves out a range that has since been found equal in both. So the
first such step records `unsure_until`, and the source sends all that it has up to there.
"""

import itertools
import operator
import stat
from collections import defaultdict
from dataclasses import replace
from typing import Any

from nvstore.base.errors import InvalidArgument, Overtaken
from nvstore.protocol import codec
from nvstore.protocol.limits import MAX_XATTR_BYTES
from nvstore.protocol.mirrors import MAX_PAGE_ITEMS, ApplyPage, Edit, PageKind, Rows
from nvstore.protocol.request import Done
from nvstore.protocol.runs import MAX_STORED_ROWS, Stored
from nvstore.protocol.slices import Slice
from nvstore_daemon.meta.db import conversions, differences, entries, inodes, long_slices, slices
from nvstore_daemon.meta.db.checkpoints import Phase
from nvstore_daemon.meta.db.database import Row
from nvstore_daemon.meta.db.long_slices import LongSlice
from nvstore_daemon.meta.db.mirrors import MIRRORS, Mirror
from nvstore_daemon.meta.db.transaction import Transaction
from nvstore_daemon.meta.db.versioned import SLICES
from nvstore_daemon.meta.ops import admission, attributes, contents, mirror_states
from nvstore_daemon.meta.ops.steps import Unfinished

_MAX_INODE = 1 << 56

_Long = list[tuple[int, LongSlice]]


def apply_page(tx: Transaction, request: ApplyPage) -> Done | Unfinished:
    (volume, mirror), page = mirror_states.require_feeder(tx, request.target), request.page
    if not request.target or page.start != mirror_states.unpack(mirror.position):
        raise Overtaken(f"the pass into mirror '{volume.name}' is at another place")
    tx.enter_live(volume)
    long = [
        (one.inode, LongSlice.of(one.run, one.run.offset, admission.check_run(tx, one.run)))
        for one in request.runs
    ]
    filled = _check_ranges(request, long)
    if (left := _make_edits(tx, mirror, page.edits)) or not _clear(tx, filled):
        unsure = max(page.stop, mirror_states.unpack(mirror.unsure_until), key=lambda at: at.order)
        MIRRORS.save(tx.db, replace(mirror, unsure_until=codec.encode(unsure)))
        return Unfinished(replace(request, page=replace(page, edits=left)))
    _put_rows(tx, page.rows)
    _put_data(tx, request, long)
    MIRRORS.save(tx.db, replace(mirror, position=codec.encode(page.stop)))
    return Done()


def _check_ranges(request: ApplyPage, long: _Long) -> list[tuple[int, int, int]]:
    """Return the inode, offset and length of those that get data."""
    page = request.page
    stored = Stored(tuple(one.run for one in request.runs), page.extents)
    if len(page.edits) + len(page.pieces) > MAX_PAGE_ITEMS or stored.rows > MAX_STORED_ROWS:
        raise InvalidArgument("a page of changes has too many ranges")
    filled = [(piece.inode, piece.offset, piece.length) for piece in page.pieces]
    filled += [(inode, one.offset, one.length) for inode, one in long]
    ranges = sorted(filled + [(edit.inode, edit.offset, edit.length) for edit in page.edits])
    for _, offset, length in ranges:
        contents.check_range(offset, length)
    for (inode, offset, length), following in itertools.pairwise(ranges):
        if (inode, offset + length) > following[:2]:
            raise InvalidArgument("two ranges in a page of changes overlap")
    return filled


def _clear(tx: Transaction, filled: list[tuple[int, int, int]]) -> bool:
    """Make holes where data is to go. Return False if that takes another transaction."""
    used = differences.with_slices(tx, list(dict.fromkeys(inode for inode, _, _ in filled)))
    for inode, offset, length in filled:
        if inode in used:
            freed_bytes, reached = slices.punch_some(tx, inode, offset, offset + length)
            if reached < offset + length or (freed_bytes and tx.is_spent):
                return False
    return True


def _make_edits(tx: Transaction, mirror: Mirror, edits: tuple[Edit, ...]) -> tuple[Edit, ...]:
    """Return what is left for another transaction."""
    for number, edit in enumerate(edits):
        if number and tx.is_spent:
            return edits[number:]
        if (done := _edit(tx, mirror, edit)) < edit.length:
            rest = replace(edit, offset=edit.offset + done, length=edit.length - done)
            return replace(rest, source_offset=edit.source_offset + done), *edits[number + 1 :]
    return ()


def _edit(tx: Transaction, mirror: Mirror, edit: Edit) -> int:
    """Return how many of its bytes are done."""
    found, long, length = list[Slice](), list[LongSlice](), edit.length
    start, shift = edit.source_offset, edit.offset - edit.source_offset
    if edit.source:
        contents.check_range(start, length)
        if edit.in_base:
            tx.enter(tx.volume, mirror.base)
        long, found, end = slices.both_kinds(tx, edit.source, start, start + length)
        tx.enter_live(tx.volume)
        length = end - start
    length = slices.punch_some(tx, edit.inode, edit.offset, edit.offset + length)[1] - edit.offset
    end = start + length
    parts = [piece.within(start, end) for piece in found if piece.offset < end]
    used = [(one.extent, one.length) for one in found] + [(one.run, one.length) for one in long]
    if used:
        conversions.mark_shared(tx.db, tx.volume.id, used)
    for whole, cut in (one.within(start, end) for one in long):
        moved = [one._replace(offset=one.offset + shift) for one in whole]
        long_slices.insert(tx, edit.inode, moved)
        parts += cut
    if parts:
        slices.insert(tx, edit.inode, [piece.at(piece.offset + shift) for piece in parts])
    return length


def _put_rows(tx: Transaction, rows: Rows) -> None:
    _check_rows(rows)
    gone: dict[int, list[Row]] = defaultdict(list)
    for key in rows.gone:
        gone[key.kind].append((key.inode, key.name))
    _count_inodes(tx, rows, [inode for inode, _ in gone[PageKind.INODES]])
    for attr in rows.inodes:  # The source's versions could coincide with this cluster's own.
        attr.data_version = tx.stamp  # type: ignore[misc]
    for kind, (table, _) in enumerate(differences.TABLES):
        differences.remove(tx, table, gone[kind])
        if records := _of_kind(rows, kind):
            table.put(tx, list(map(operator.attrgetter(*table.columns.split(", ")), records)))


def _of_kind(rows: Rows, kind: int) -> tuple[Any, ...]:
    found: tuple[Any, ...] = getattr(rows, PageKind(kind).name.lower())
    return found


def _check_rows(rows: Rows) -> None:
    if len(rows.gone) + sum(len(_of_kind(rows, k)) for k in range(PageKind.DATA)) > MAX_PAGE_ITEMS:
        raise InvalidArgument("a page of changes has too many rows")
    for attr in rows.inodes:
        attributes.check_ids(attr.uid, attr.gid)
        contents.check_range(0, attr.size)
        if not (0 < attr.inode < _MAX_INODE and 0 < attr.mode < 1 << 16 and stat.S_IFMT(attr.mode)):
            raise InvalidArgument("an inode in a page of changes has a bad number or mode")
    for entry in rows.entries:
        entries.check_name(entry.name)
    if any(len(xattr.value) > MAX_XATTR_BYTES for xattr in rows.xattrs):
        raise InvalidArgument("an attribute in a page of changes is too large")
    if any(checkpoint.phase not in set(Phase) for checkpoint in rows.checkpoints):
        raise InvalidArgument("a checkpoint in a page of changes has an unknown phase")


def _count_inodes(tx: Transaction, rows: Rows, gone: list[int]) -> None:
    volume, numbers = tx.volume, [attr.inode for attr in rows.inodes]
    old = inodes.find_many(tx, numbers + gone).values()
    grown_bytes = sum(a.stored_bytes for a in rows.inodes) - sum(a.stored_bytes for a in old)
    contents.check_quota(tx, grown_bytes)
    if (more := len(numbers) - len(old)) > 0:
        inodes.check_quota(tx, more)
    volume.used_bytes += grown_bytes
    volume.inodes += more
    volume.next_inode = max([volume.next_inode, *(number + 1 for number in numbers)])


def _put_data(tx: Transaction, request: ApplyPage, long: _Long) -> None:
    page = request.page
    if page.pieces or page.extents:
        placed = [Slice(p.offset, p.length, p.extent, p.extent_offset) for p in page.pieces]
        admission.admit(tx, page.extents, tuple(placed))
        rows = [
            (piece.inode, part.offset, part.length, part.extent, part.extent_offset)
            for piece, whole in zip(page.pieces, placed, strict=True)
            for part in whole.by_window()
        ]
        SLICES.put(tx, rows)
    if long:
        admission.admit_runs(tx, [one.run for one in request.runs])
        for inode, one in long:
            long_slices.insert(tx, inode, [one])
