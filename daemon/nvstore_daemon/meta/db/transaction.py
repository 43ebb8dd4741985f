"""One operation's view of the database, and the record of what it changed."""

from dataclasses import dataclass, field
from typing import Any

from nvstore.base.errors import Error, InvalidArgument, NameTooLong, TryAgain
from nvstore.base.system import System
from nvstore.protocol.files import Attr, Entry, Facts, FileMap
from nvstore.protocol.limits import ROOT_INODE
from nvstore.protocol.request import Access, Request
from nvstore.protocol.volumes import VolumeState
from nvstore_daemon.meta.db import mirrors
from nvstore_daemon.meta.db.database import Database, value
from nvstore_daemon.meta.db.delegations import WHOLE_VOLUME, DelegatedAway, Delegations
from nvstore_daemon.meta.db.events import Event, Presence
from nvstore_daemon.meta.db.leases import LeaseRow
from nvstore_daemon.meta.db.tokens import Token
from nvstore_daemon.meta.db.volumes import VOLUMES, VolumeRow

VISIBLE = "volume = ? AND born <= ? AND died > ?"
"""Selects the rows that a transaction sees, given `Transaction.view`."""

STEP_ROWS = 4096
"""After so many rows, work that can be put down leaves the database to others."""
_MOST_ROWS = 1 << 16
_NO_DELEGATIONS = Delegations()


@dataclass(slots=True)
class Effects:
    """Acted on after the commit. Inodes are (volume, inode)."""

    recalled: set[tuple[int, int]] = field(default_factory=set)
    recalled_from_all: list[tuple[int, int]] = field(default_factory=list)
    """Recalled even from caches that were never told of them."""
    disclosed: list[int] = field(default_factory=list)
    """Inodes that the caller may now cache."""
    events: list[Event] = field(default_factory=list)
    replayed: bool = False
    wanted_back: list[DelegatedAway] = field(default_factory=list)


class Transaction:
    def __init__(self, db: Database, system: System, presence: Presence, stamp: int) -> None:
        self.db = db
        self.system = system
        self.presence = presence
        self.stamp = stamp
        self.now_ns = system.now_ns()
        self.caller: LeaseRow | None = None
        self.request: Request[Any] | None = None
        self.token: Token | None = None
        self.walkable: dict[int, bool] = {}
        """The directories found so far to be in, or out of, the token's reach."""
        self.delegations = _NO_DELEGATIONS
        self.heeds_delegations = True
        """Off for the few operations that must never wait for a holder."""
        self.effects = Effects()
        self.changed_attrs: dict[int, Attr] = {}
        self.changed_entries: dict[tuple[int, bytes], int] = {}
        self._volume: VolumeRow | None = None
        self._snapshot = 0
        self._is_mirrored: bool | None = None
        self._counters = (0, 0, 0)
        self._rows_before = db.rows

    @property
    def is_spent(self) -> bool:
        return self.db.rows - self._rows_before >= STEP_ROWS

    def refuse_if_too_deep(self) -> None:
        """For a walk through directories, which cannot be put down and has no other bound."""
        if self.db.rows - self._rows_before > _MOST_ROWS:
            raise NameTooLong("the request leads through too many directories and links")

    @property
    def lease(self) -> LeaseRow:
        if self.caller is None:
            raise InvalidArgument("this request needs a lease")
        return self.caller

    @property
    def volume(self) -> VolumeRow:
        """The volume being worked on: the lease's, unless another was entered."""
        if self._volume is None:
            lease = self.lease
            volume, snapshot = _open_volume(self.db, lease), lease.snapshot
            if volume.state == VolumeState.MIRROR and not snapshot:
                snapshot = mirrors.generation_for(self.db, volume, lease, self.request, self.now_ns)
            elif volume.frozen and self.request and self.request.ACCESS is Access.WRITE:
                self.db.read_ahead(mirrors.OLDEST_BASE, volume.id)
            self.enter(volume, snapshot)
        assert self._volume is not None
        return self._volume

    @property
    def root(self) -> int:
        """Where absolute paths start, and `..` stops."""
        return self.token.root if self.token else ROOT_INODE

    @property
    def view(self) -> tuple[int, int, int]:
        volume = self.volume
        generation = self._snapshot or volume.generation
        return volume.id, generation, generation

    @property
    def is_mirrored(self) -> bool:
        """Whether changes to the volume have to be noted for a mirror."""
        if self._is_mirrored is None:
            self._is_mirrored = bool(value(self.db, mirrors.OLDEST_BASE, self.volume.id))
        return self._is_mirrored

    def enter(self, volume: VolumeRow, snapshot: int = 0) -> None:
        """Without a snapshot, a mirror is seen in the one that it shows."""
        if volume.state == VolumeState.MIRROR and not snapshot:
            mirror = mirrors.find(self.db, volume.id)
            snapshot = mirror.shown if mirror else 0
        self.enter_live(volume)
        self._snapshot = snapshot

    def enter_live(self, volume: VolumeRow) -> None:
        self.finish()
        self.changed_attrs.clear()
        self.changed_entries.clear()
        self._volume, self._snapshot = volume, 0
        self._is_mirrored = None if volume.frozen else False
        self._counters = (volume.used_bytes, volume.inodes, volume.next_inode)

    def finish(self) -> None:
        """Store the volume's counters, which operations change in memory."""
        if volume := self._volume:
            counters = (volume.used_bytes, volume.inodes, volume.next_inode)
            if counters != self._counters:
                self._counters = counters
                self.db.send(
                    "UPDATE volumes SET used_bytes = ?, inodes = ?, next_inode = ? WHERE id = ?",
                    *counters,
                    volume.id,
                )

    def roll_back(self) -> None:
        """Undo the operation so far. The others in its batch stand."""
        self.db.undo_operation()
        self.effects, self._volume = Effects(), None
        self.changed_attrs.clear()
        self.changed_entries.clear()

    def require_undelegated(self, *inodes: int) -> None:
        """Whatever reads an inode or a directory's names calls this, and so every change does."""
        volume = self.volume.id
        if self.delegations.by_volume.get(volume) and self.heeds_delegations and not self._snapshot:
            own = self.caller.id if self.caller else None
            for inode in inodes:
                if (holder := self.delegations.holder(volume, inode)) and holder != own:
                    raise DelegatedAway(volume, inode, [holder])

    def ask_back(self, *inodes: int) -> bool:
        """Return whether any is delegated, and have it recalled without waiting for that.

        Upkeep serves all volumes in turn, so it passes over these. Their holder may be dead.
        """
        try:
            self.require_undelegated(*inodes)
        except DelegatedAway as conflict:
            self.effects.wanted_back.append(conflict)
            return True
        return False

    def require_no_delegations(self, volume: int) -> None:
        if holders := self.delegations.holders(volume):
            raise DelegatedAway(volume, WHOLE_VOLUME, holders)

    def recall(self, inode: int) -> None:
        self.effects.recalled.add((self.volume.id, inode))

    def recall_from_all(self, inode: int) -> None:
        self.effects.recalled_from_all.append((self.volume.id, inode))

    def announce(self, event: Event) -> None:
        self.effects.events.append(event)

    def facts(
        self,
        *attrs: Attr,
        entries: tuple[Entry, ...] = (),
        maps: tuple[FileMap, ...] = (),
        more: bool = False,
    ) -> Facts:
        """Report these, and all that the operation changed, to a caller who may cache them."""
        if self.changed_attrs:
            attrs = tuple(({attr.inode: attr for attr in attrs} | self.changed_attrs).values())
        if self.changed_entries:
            entries += tuple(Entry(*name, inode) for name, inode in self.changed_entries.items())
        self.effects.disclosed += [attr.inode for attr in attrs]
        self.effects.disclosed += {entry.parent for entry in entries}
        return Facts(self.stamp, attrs, entries, maps, more)


def _open_volume(db: Database, lease: LeaseRow) -> VolumeRow:
    if not lease.volume:
        raise InvalidArgument("this request needs a lease on a volume")
    volume = VOLUMES.find(db, "id = ?", lease.volume)
    if volume is None or volume.state in (VolumeState.DELETED, VolumeState.PURGING):
        raise Error("the volume has been deleted")
    if lease.snapshot:
        exists = "SELECT 1 FROM snapshots WHERE volume = ? AND generation = ?"
        if not value(db, exists, volume.id, lease.snapshot):
            raise Error("the snapshot has been deleted")
    elif volume.state not in (VolumeState.READY, VolumeState.MIRROR):
        raise TryAgain(f"volume '{volume.name}' is {volume.state}")
    return volume
