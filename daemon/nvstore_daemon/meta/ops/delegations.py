"""Granting delegations, and applying what their holders have done.

None of these waits for another holder, or two could wait for each other. So a batch may unlink a
file that someone else holds. That changes only its links and ctime, of which the other is told.
"""

import dataclasses
import operator
from collections import defaultdict
from typing import Any

from nvstore.base.errors import InvalidArgument, Unsupported
from nvstore.protocol.changes import DelegatedTree
from nvstore.protocol.delegation import (
    BLOCK_INODES,
    MAX_CHANGES,
    MAX_GRANTS,
    Applied,
    ApplyChanges,
    Change,
    ChangeKind,
    Delegate,
    Delegated,
    GiveBack,
    Room,
)
from nvstore.protocol.files import Attr, Facts
from nvstore.protocol.limits import MAX_PAGE_ENTRIES
from nvstore.protocol.request import Done, Request
from nvstore.protocol.slices import Slice
from nvstore_daemon.meta.db import (
    checkpoints,
    delegations,
    entries,
    fragments,
    inodes,
    migrations,
    modes,
)
from nvstore_daemon.meta.db.events import StagingChanged
from nvstore_daemon.meta.db.transaction import Transaction
from nvstore_daemon.meta.db.versioned import ENTRIES, INODES, ORPHANS, SLICES
from nvstore_daemon.meta.ops import admission, contents, truncation
from nvstore_daemon.meta.ops.once import Operation
from nvstore_daemon.meta.ops.steps import Unfinished

_NO_QUOTA = 1 << 62
_SCHEMA_VERSION = 2
"""A release before this one would let others change what is held, and refuse the holder's batch."""
_row_of = operator.attrgetter(*(field.name for field in dataclasses.fields(Attr)))


def refuse(tx: Transaction, request: Delegate) -> Delegated:
    return Delegated(Facts(tx.stamp), _room(tx))


def delegate(tx: Transaction, request: Delegate) -> Delegated:
    lease, volume, table = tx.lease, tx.volume, tx.delegations
    if modes.is_bound(tx) or volume.block or not lease.caches:
        # Only the server knows what a token's user may do, and a refusal must not come late.
        raise Unsupported("delegations are for mounts of files, without a token's user")
    attr = inodes.require(tx, request.inode)
    holder = table.holder(volume.id, attr.inode)
    if (
        holder not in (None, lease.id)
        or table.count(lease.id) + 2 > MAX_GRANTS
        or not attr.links
        or (attr.round and not checkpoints.is_staging(tx, attr.round))
    ):
        return refuse(tx, request)
    migrations.shut_out_before(tx.db, _SCHEMA_VERSION)
    table.grant(tx.db, volume.id, attr.inode, lease.id)
    tx.recall(attr.inode)
    first = 0
    if request.numbers:
        first = volume.next_inode + -volume.next_inode % BLOCK_INODES
        volume.next_inode = first + BLOCK_INODES
        table.grant(tx.db, volume.id, delegations.block_of(first), lease.id)
    listed = request.names and attr.is_directory and 0 < attr.size <= MAX_PAGE_ENTRIES
    names = entries.page(tx, attr.inode, b"", MAX_PAGE_ENTRIES) if listed else ()
    return Delegated(tx.facts(attr, entries=tuple(names)), _room(tx), first)


def give_back(tx: Transaction, request: GiveBack) -> Done:
    delegations.delete(tx.db, tx.lease.id)
    tx.delegations.forget(tx.lease.id)
    return Done()


def apply_changes(tx: Transaction, request: ApplyChanges) -> Applied | Unfinished:
    changes, offered = request.changes, (request.extent,) if request.extent else ()
    if not 0 < len(changes) <= MAX_CHANGES:
        raise InvalidArgument(f"a batch holds from 1 to {MAX_CHANGES} changes")
    admission.read_ahead(tx, offered)
    tree, made, pieces = _Rows(tx, changes), 0, list[tuple[int, Slice]]()
    for inode in dict.fromkeys(one.inode for one in changes if one.kind == ChangeKind.APPEND):
        if inode in tree.before and truncation.holds_up(tx, tree.held(inode), _NO_QUOTA):
            return Unfinished(request)
    for change in changes:
        if change.kind == ChangeKind.MAKE:
            tree.require_unused(change.inode)
            made += 1
        attr = tree.perform(change, tx.stamp)
        if change.kind in (ChangeKind.MAKE, ChangeKind.APPEND) and (length := change.size_bytes):
            if not offered:
                raise InvalidArgument("a batch has bytes and no extent")
            piece = Slice(attr.size - length, length, offered[0].id, change.extent_offset)
            pieces.append((attr.inode, piece))
    size_bytes = sum(piece.length for _, piece in pieces)
    if made:
        inodes.check_quota(tx, made)
    if offered:
        contents.check_quota(tx, size_bytes)
        admission.admit(tx, offered, tuple(piece for _, piece in pieces))
        _insert(tx, pieces)
    tx.volume.inodes += made
    tx.volume.used_bytes += size_bytes
    tree.save()
    return Applied(tx.stamp, _room(tx))


def _insert(tx: Transaction, pieces: list[tuple[int, Slice]]) -> None:
    rows, appended = [], defaultdict[int, list[Slice]](list)
    for inode, whole in pieces:
        if whole.offset:
            appended[inode].append(whole)
        for part in whole.by_window() if whole.offset else (whole,):
            rows.append((inode, part.offset, part.length, part.extent, part.extent_offset))
    SLICES.put(tx, rows)
    for inode, own in appended.items():
        fragments.note(tx, inode, own)


def _room(tx: Transaction) -> Room:
    volume = tx.volume
    size_bytes = (volume.size_bytes or _NO_QUOTA) - volume.used_bytes
    return Room(size_bytes, (volume.max_inodes or _NO_QUOTA) - volume.inodes, tx.now_ns)


class _Rows(DelegatedTree):
    """Reads all that a batch names in a few statements, and writes its net effect in a few more."""

    def __init__(self, tx: Transaction, changes: tuple[Change, ...]) -> None:
        self._tx = tx
        numbers = {number for one in changes for number in (one.inode, one.parent) if number}
        self.before = inodes.find_many(tx, sorted(numbers))
        self._attrs: dict[int, Attr] = {}
        self._checked: set[int] = set()
        self._names: dict[tuple[int, bytes], int] = {}
        self._names_before: dict[tuple[int, bytes], int] = {}
        asked = defaultdict(list)
        for one in changes:
            if (directory := self.before.get(one.parent)) and directory.size:
                asked[one.parent].append(one.name)
        for parent, names in asked.items():
            for name, inode in entries.inodes_named(tx, parent, names).items():
                self._names_before[parent, name] = inode

    def require_unused(self, inode: int) -> None:
        """Upkeep frees nothing in a block that is held, so a number with no row was never used."""
        tx = self._tx
        holder = tx.delegations.by_volume.get(tx.volume.id, {}).get(delegations.block_of(inode))
        if inode <= 0 or holder != tx.lease.id or inode in self.before or inode in self._attrs:
            raise InvalidArgument(f"inode number {inode} is not the caller's to use")
        self._checked.add(inode)

    def held(self, inode: int) -> Attr:
        tx, attr = self._tx, self.attr(inode)
        if inode not in self._checked:
            if tx.delegations.holder(tx.volume.id, inode) != tx.lease.id:
                raise InvalidArgument(f"inode {inode} is not delegated to the caller")
            if checkpoints.require_unsealed(tx, attr) != attr.round:
                raise InvalidArgument(f"inode {inode} has left its checkpoint")
            self._checked.add(inode)
        return attr

    def attr(self, inode: int) -> Attr:
        return self._attrs.get(inode) or self.before.get(inode) or inodes.require(self._tx, inode)

    def child(self, parent: int, name: bytes) -> int:
        found = self._names.get((parent, name))
        return self._names_before.get((parent, name), 0) if found is None else found

    def put(self, attr: Attr) -> None:
        self._attrs[attr.inode] = attr

    def put_name(self, parent: int, name: bytes, inode: int) -> None:
        self._names[parent, name] = inode

    def save(self) -> None:
        tx, attrs, volume = self._tx, self._attrs, self._tx.volume.id
        INODES.put(tx, list(map(_row_of, attrs.values())))
        for key, inode in self._names.items():
            if not inode and key in self._names_before:
                ENTRIES.delete(tx, ENTRIES.by_key, *key)
        if named := [(*key, inode) for key, inode in self._names.items() if inode]:
            ENTRIES.put(tx, named)
        orphans = []
        for inode, attr in attrs.items():
            old = self.before.get(inode)
            if not attr.links:
                orphans.append((inode, tx.now_ns))
            elif old and not old.links:
                ORPHANS.delete(tx, ORPHANS.by_key, inode)
            if old:
                tx.effects.recalled.add((volume, inode))
            if attr.round and attr.is_directory:
                tx.announce(StagingChanged(volume, attr.round, inode))
        if orphans:
            ORPHANS.put(tx, orphans)
        tx.effects.disclosed += attrs


OPERATIONS: dict[type[Request[Any]], Operation] = {
    Delegate: delegate,
    GiveBack: give_back,
    ApplyChanges: apply_changes,
}
