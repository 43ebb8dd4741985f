"""Mirrors: a volume that follows the snapshots of another, usually on another cluster.

The two servers never meet. One client asks the source how two of its snapshots differ, moves the
bytes, and hands each page of differences to the mirror. Each request acts on its lease's volume.
"""

import enum

from nvstore.protocol.codec import record
from nvstore.protocol.extents import Extent, ExtentId
from nvstore.protocol.files import Attr, Entry
from nvstore.protocol.request import Access, Done, Effect, Request, request
from nvstore.protocol.runs import Run

MAX_BASES = 64
MAX_PAGE_ITEMS = 1024
"""Of rows in a page, and of ranges."""


@record
class MirrorPeer:
    """The volume at the other end."""

    cluster: bytes
    volume_id: int
    name: str


@record
class Base:
    """A snapshot from which its volume can tell what has changed. Both ends give it one name."""

    name: str
    created_ns: int
    peer: MirrorPeer
    """Whom it was taken for."""


class PageKind(enum.IntEnum):
    """What a pass sends, in this order."""

    INODES = 0
    ENTRIES = 1
    XATTRS = 2
    CHECKPOINTS = 3
    ORPHANS = 4
    TRUNCATIONS = 5
    DATA = 6
    END = 7


@record
class PassPosition:
    """A place in a pass: past the row with this key, or before this byte of a file.

    It says nothing of slices, so compaction cannot change its meaning.
    """

    kind: int = 0
    inode: int = 0
    name: bytes = b""
    offset: int = 0

    @property
    def order(self) -> tuple[int, int, bytes, int]:
        return self.kind, self.inode, self.name, self.offset


START, END = PassPosition(), PassPosition(int(PageKind.END))


@record
class Xattr:
    inode: int
    name: bytes
    value: bytes


@record
class CheckpointRow:
    inode: int
    phase: str
    parent: int
    name: bytes
    attempt: str
    world_size: int
    number: int
    sequence: int
    published_ns: int
    pinned: int


@record
class Orphan:
    inode: int
    since_ns: int


@record
class Truncation:
    inode: int
    start: int


@record
class Rows:
    """The rows that are new or may have changed, in order of `PageKind`."""

    inodes: tuple[Attr, ...] = ()
    entries: tuple[Entry, ...] = ()
    xattrs: tuple[Xattr, ...] = ()
    checkpoints: tuple[CheckpointRow, ...] = ()
    orphans: tuple[Orphan, ...] = ()
    truncations: tuple[Truncation, ...] = ()
    gone: tuple[PassPosition, ...] = ()
    """The keys of those that no longer exist."""


@record
class MirroredSlice:
    """Bytes of a file, and where one extent has them."""

    inode: int
    offset: int
    length: int
    extent: ExtentId
    extent_offset: int


@record
class Edit:
    """A change to a file that takes no data: a hole, or bytes that the mirror has elsewhere."""

    inode: int
    offset: int
    length: int
    source: int = 0
    """The inode that has them, or 0 for a hole."""
    source_offset: int = 0
    in_base: bool = False
    """They are in the base snapshot. Else an earlier page has brought that inode up to date."""


@record
class Page:
    """No two of its pieces and edits overlap."""

    start: PassPosition
    stop: PassPosition
    rows: Rows
    edits: tuple[Edit, ...]
    pieces: tuple[MirroredSlice, ...]
    extents: tuple[Extent, ...]


@record
class Bases:
    bases: tuple[Base, ...]
    upstream: MirrorPeer | None
    """Whom this volume follows, if it is a mirror itself."""


@request(320, Access.READ)
class ListBases(Request[Bases]):
    pass


@request(321, Access.WRITE, Effect.ONCE)
class TakeBase(Request[Base]):
    peer: MirrorPeer


@request(322, Access.WRITE, Effect.ONCE)
class SettleBases(Request[Done]):
    """Note which snapshot the peer shows, if any, and let go of those that it cannot need."""

    peer: MirrorPeer
    shown: str
    unneeded: tuple[str, ...]


@request(323, Access.READ)
class GetPage(Request[Page]):
    """The next differences between two bases. With no `base`, all that `target` has."""

    base: str
    target: str
    start: PassPosition
    unsure_until: PassPosition
    most_bytes: int
    most_items: int = MAX_PAGE_ITEMS


@record
class Claim:
    follows: bool
    """Else it takes `MakeMirror` first, and only `empty` and `common_ns` are filled in."""
    empty: bool = False
    common_ns: int = 0
    """When the newest snapshot that both ends have was taken, or 0."""
    rewinding: bool = False
    """It is undoing a pass that cannot be finished. Ask again."""
    base: str = ""
    target: str = ""
    """Of a pass that is unfinished, and goes on at `position`."""
    position: PassPosition = START
    unsure_until: PassPosition = START
    """From `position` up to here, a page was applied in part, and files may not be as in `base`."""


@request(324, Access.WRITE, Effect.ONCE)
class ClaimMirror(Request[Claim]):
    """Become the one lease that feeds this mirror. It discards nothing that was ever shown."""

    source: MirrorPeer
    bases: tuple[Base, ...]


@request(325, Access.ADMIN, Effect.ONCE)
class MakeMirror(Request[Done]):
    """Have the volume follow this source, from the newest snapshot that both have."""

    source: MirrorPeer
    bases: tuple[Base, ...]
    discard: bool
    """Without it, the volume must be empty."""


@request(326, Access.WRITE, Effect.ONCE)
class BeginPass(Request[Done]):
    target: str
    created_ns: int


@record
class FileRun:
    inode: int
    run: Run


@request(327, Access.WRITE, Effect.ONCE)
class ApplyPage(Request[Done]):
    """The page's extents, and these runs, are on the mirror's own devices."""

    target: str
    page: Page
    runs: tuple[FileRun, ...]


@request(328, Access.WRITE, Effect.ONCE)
class PublishPass(Request[Done]):
    target: str
    recalled: bool = False
    """Set by the server for its own second step."""


@request(329, Access.ADMIN, Effect.ONCE)
class PromoteMirror(Request[Done]):
    """The volume is `restoring` until it is ready for writes."""

    volume: str


class Role(enum.StrEnum):
    SOURCE = "source"
    MIRROR = "mirror"
    PROMOTED = "promoted"


@record
class MirrorInfo:
    volume: str
    role: str
    peer_cluster: str
    peer_volume: str
    snapshot: str
    """The one that the mirror shows, or showed when it was promoted. Empty until it has one."""
    created_ns: int
    lag_s: float | None
    """The age of that snapshot, for as long as a mirror shows it."""
    in_pass: bool
    """A pass is running, or waits to be resumed."""


@record
class Mirrors:
    mirrors: tuple[MirrorInfo, ...]


@request(330, Access.READ)
class ListMirrors(Request[Mirrors]):
    """A token gets those of its own volume."""


CHANGING = (TakeBase, SettleBases, ClaimMirror, BeginPass, ApplyPage, PublishPass)
