"""Making a change in this mount's memory, under a delegation, for the journal to send later.

The caller is told that the change has happened, so the server must never have cause to refuse it.
Each method therefore checks all that the server would, and only then performs anything. Nothing
here waits: what is missing is raised, for `delegation` to fetch it or to ask the server instead.

Invariant: a method that raises has changed nothing that a caller can see.
"""

import math
import stat
from collections import Counter
from dataclasses import replace
from typing import Any, Protocol

import trio

from nvstore.base.buffers import Bytes
from nvstore.base.checksum import BLOCK_BYTES
from nvstore.base.units import KIB
from nvstore.fs.grants import Grants
from nvstore.fs.journal import ChangeBatch, Journal
from nvstore.fs.losses import UnreportedLosses
from nvstore.fs.pending import NotHeld, Pending
from nvstore.fs.writer import WriteBuffers
from nvstore.protocol import acls, changes, files
from nvstore.protocol.delegation import Change, ChangeKind
from nvstore.protocol.files import NOW_NS, Attr, Entry, Facts
from nvstore.protocol.limits import MAX_LINKS
from nvstore.protocol.request import Request
from nvstore.protocol.slices import APPEND

ALL_INODES = 0
"""Among busy inodes: the request may touch any."""

_STREAK, _STREAK_GAP_S = 8, 0.25
"""By default a delegation pays only in a row of creates, so it is asked for only after so many."""
_QUIET_S, _WRITEBACK_QUIET_S = 0.2, 1.0
_SMALL_APPEND_BYTES = 256 * KIB


class Voting(Protocol):
    def is_writing(self, round_id: int) -> bool: ...

    def has_all_ranks(self, round_id: int) -> bool: ...


class Declined(Exception):
    """It is for the server."""


class Full(Exception):
    """The journal has no room for it."""


class LocalChanges:
    def __init__(self, shared: WriteBuffers, writeback: bool) -> None:
        self.rounds: Voting
        self.losses = UnreportedLosses()
        self.busy: Counter[int] = Counter()
        """The inodes that changes now under way at the server name."""
        self.created_at = -math.inf
        self._metadata, self._cache = shared.metadata, shared.metadata.cache
        self._holds = shared.lease.holds
        self._writeback = writeback
        self.pending = pending = Pending(self._cache)
        self.journal = journal = Journal(pending, shared, self.is_lazy)
        quiet_s = _WRITEBACK_QUIET_S if writeback else _QUIET_S
        self.grants = Grants(shared.lease, self._cache, pending, journal, quiet_s, shared.nursery)
        self._streak = 0
        self._version = 0
        """Counts down, since no `data_version` of the server's is negative."""

    @property
    def is_in_streak(self) -> bool:
        return self._streak >= _STREAK

    def count_create(self) -> None:
        now = trio.current_time()
        self._streak = self._streak + 1 if now - self.created_at < _STREAK_GAP_S else 1
        self.created_at = now

    def is_lazy(self, round_id: int) -> bool:
        return self._writeback or bool(round_id)

    def try_write(self, inode: int, offset: int, data: Bytes, may_start: bool) -> bool:
        """Add to the file's draft or, if it `may_start`, begin one at its end."""
        journal, pending, grants = self.journal, self.pending, self.grants
        draft = journal.drafts.get(inode)
        if not data or journal.data_bytes + len(data) > grants.room_bytes:
            return False
        if draft is None:
            if not (may_start and (attr := self.appendable(inode, offset, data))):
                return False
            if not (pending.holds(inode) and self._may_change(attr) and journal.fits(len(data))):
                return False
            pending.put(attr)
            draft = journal.start_draft(Change(ChangeKind.APPEND, 0, inode), attr.round, attr.size)
        attr = pending.attrs[inode]
        if not journal.write(draft, attr.size if offset == APPEND else offset, data):
            return False
        size, now_ns = draft.start + len(draft.data), grants.now_ns()
        pending.revise(
            replace(
                attr,
                size=size,
                stored_bytes=attr.stored_bytes + size - attr.size,
                mtime_ns=now_ns,
                ctime_ns=now_ns,
                data_version=self._new_version(),
            )
        )
        grants.used_at = trio.current_time()
        return True

    def _may_change(self, attr: Attr) -> bool:
        busy = self.busy and (attr.inode in self.busy or ALL_INODES in self.busy)
        usable = self.grants.is_usable and self._metadata.trusted
        return usable and not busy and (not attr.round or self.rounds.is_writing(attr.round))

    def _require(self, attr: Attr) -> Attr:
        if not (self.grants.is_usable and self.pending.holds(attr.inode)):
            raise NotHeld(attr.inode)
        if not self._may_change(attr):
            raise Declined
        return attr

    def _lazily(self, inode: int) -> Attr:
        """Return the attributes of an inode in which changes may wait."""
        attr = self.pending.attr(inode) if self._writeback else self._cache.attr(inode)
        if attr is None or not self.is_lazy(attr.round):
            raise Declined
        return attr

    def appendable(self, inode: int, offset: int, data: Bytes) -> Attr | None:
        attr = self._cache.attr(inode)
        fits = attr and offset in (APPEND, attr.size) and len(data) <= _SMALL_APPEND_BYTES
        lazy = attr and fits and attr.links and not attr.xattrs and self.is_lazy(attr.round)
        return attr if lazy and not self.losses.has_news else None

    def _new_version(self) -> int:
        self._version -= 1
        return self._version

    def make(self, request: Request[Any], drafts: bool) -> tuple[Facts, ChangeBatch | None]:
        """Return no batch if it is part of a draft."""
        if isinstance(request, files.Create):
            return self._create(request, drafts)
        if isinstance(request, files.SetAttr):
            return self._set_attr(request)
        assert isinstance(request, files.Remove | files.Link | files.Rename)
        directory = self._lazily(request.parent)
        if isinstance(request, files.Remove):
            planned = [self._plan_unlink(directory, request.name, request.directory)]
        elif isinstance(request, files.Link) and not request.replace:
            attr = self._require(self.pending.attr(request.inode))
            planned = [self._plan_link(attr, directory, request.name)]
        elif type(request) is files.Rename and not request.exchange:
            planned = self._plan_rename(request, directory)
        else:
            raise Declined
        if not self.journal.fits():
            raise Full
        for change in planned:
            self.journal.seal(change.inode)
        # Only the first can be refused, since the plans have checked the rest.
        attr = [self.pending.perform(change, 0) for change in planned][-1]
        names = {
            (one.parent, one.name): one.inode * (one.kind == ChangeKind.LINK) for one in planned
        }
        entries = tuple(Entry(*name, inode) for name, inode in names.items())
        return Facts(0, (attr,), entries), self._add(planned, directory.round)

    def _create(self, request: files.Create, drafts: bool) -> tuple[Facts, ChangeBatch | None]:
        grants, pending, journal = self.grants, self.pending, self.journal
        if stat.S_IFMT(request.mode) not in changes.TYPES or request.acl is not None:
            raise Declined
        if request.rdev or not changes.is_plain_name(request.name):
            raise Declined
        if self._writeback or self.is_in_streak:
            directory = self._require(pending.attr(request.parent))
        elif (known := self._cache.attr(request.parent)) is None:
            raise Declined
        else:
            directory = self._require(known)
        if not grants.numbers:
            raise NotHeld(directory.inode)
        if len(pending.unborn) >= grants.room_inodes:
            raise Declined
        # A create that waits holds its directory's lock, so in an outage only writes do.
        if not journal.fits(BLOCK_BYTES if drafts and not journal.is_stalled else 0):
            raise Full
        if journal.is_sending and not (drafts or self.is_lazy(directory.round)):
            raise Declined  # It would wait for the bytes of other files.
        rights, inode = acls.of_new(directory, request), grants.numbers[0]
        at_ns = self._time_in(directory)
        where = (ChangeKind.MAKE, at_ns, inode, directory.inode, request.name)
        owner = (rights.mode, request.uid, rights.gid)
        change = Change(*where, *owner, at_ns, at_ns, at_ns, request.target)
        attr = pending.perform(change, self._new_version())
        grants.numbers = grants.numbers[1:]
        pending.unborn.add(inode)
        self._holds.defer(inode)
        facts = Facts(0, (attr,), (Entry(directory.inode, request.name, inode),))
        if not drafts:
            return facts, self._add([change], directory.round)
        journal.start_draft(change, directory.round, 0)
        grants.used_at = trio.current_time()
        return facts, None

    def _set_attr(self, request: files.SetAttr) -> tuple[Facts, ChangeBatch | None]:
        pending, journal, inode = self.pending, self.journal, request.inode
        draft = journal.drafts.get(inode)
        is_new = draft is not None and draft.change.kind == ChangeKind.MAKE
        if request.size is not None or not pending.holds(inode):
            raise Declined
        if not is_new:
            self._require(self._lazily(inode))
            if not journal.fits():
                raise Full
            journal.seal_around((inode,))  # A file that came later would change the times again.
        attr = pending.attr(inode)
        at_ns = self._time_in(attr)
        change = Change(
            *(ChangeKind.SET, at_ns, inode, 0, b""),
            attr.mode if request.mode is None else stat.S_IFMT(attr.mode) | request.mode & 0o7777,
            attr.uid if request.uid is None else request.uid,
            attr.gid if request.gid is None else request.gid,
            _time(request.atime_ns, attr.atime_ns, at_ns),
            _time(request.mtime_ns, attr.mtime_ns, at_ns),
        )
        facts = Facts(0, (pending.perform(change, 0),))
        if draft is not None and is_new:
            draft.touched += pending.take_touched()
            return facts, None
        return facts, self._add([change], attr.round)

    def _plan_unlink(self, directory: Attr, name: bytes, as_directory: bool) -> Change:
        self._require(directory)
        inode = changes.is_plain_name(name) and self.pending.child(directory.inode, name)
        attr = self.pending.attr(inode) if inode else None
        if attr is None or attr.is_directory != as_directory or attr.round != directory.round:
            raise Declined
        if attr.is_directory:
            self._require(attr)
        elif attr.inode in self.busy or not (attr.links == 1 or self.pending.holds(attr.inode)):
            raise Declined  # Others would see its other names, and the wrong count of them.
        return Change(
            ChangeKind.UNLINK, self._time_in(directory), attr.inode, directory.inode, name
        )

    def _plan_link(self, attr: Attr, directory: Attr, name: bytes) -> Change:
        self._require(directory)
        fits = attr.round == directory.round and directory.is_directory and directory.links
        if not (fits and 0 < attr.links < MAX_LINKS and changes.is_plain_name(name)):
            raise Declined
        return Change(ChangeKind.LINK, self._time_in(directory), attr.inode, directory.inode, name)

    def _plan_rename(self, request: files.Rename, source: Attr) -> list[Change]:
        pending, name = self.pending, request.new_name
        if not pending.holds(source.inode):
            raise Declined
        inode = changes.is_plain_name(request.name) and pending.child(source.inode, request.name)
        if not (inode and pending.holds(inode)) or (moved := pending.attr(inode)).is_directory:
            raise Declined
        self._require(moved)
        target = self._require(pending.attr(request.new_parent))
        other = changes.is_plain_name(name) and pending.child(target.inode, name)
        if other == inode or (other and request.no_replace):
            raise Declined
        replaced = [self._plan_unlink(target, name, as_directory=False)] if other else []
        linked = self._plan_link(moved, target, name)
        return [*replaced, linked, self._plan_unlink(source, request.name, as_directory=False)]

    def _time_in(self, attr: Attr) -> int:
        return max(self.grants.now_ns(), attr.ctime_ns + 1)

    def _add(self, made: list[Change], round_id: int) -> ChangeBatch:
        self.grants.used_at = trio.current_time()
        return self.journal.add(made, round_id)


def _time(wanted_ns: int | None, old_ns: int, now_ns: int) -> int:
    return old_ns if wanted_ns is None else now_ns if wanted_ns == NOW_NS else wanted_ns
