"""Delegations: a mount's right to change some inodes by itself, and to tell the server later.

A mount holds a directory, with its names, or a file, or a block of unused inode numbers and all
that it makes of them. Nobody else uses those until it gives them back or its lease ends.
"""

import enum

from nvstore.protocol.codec import record
from nvstore.protocol.extents import Extent
from nvstore.protocol.files import Facts
from nvstore.protocol.request import Access, Done, Effect, ReachableInode, Request, request

BLOCK_BITS = 9
BLOCK_INODES = 1 << BLOCK_BITS
MAX_GRANTS = 2048
"""Of inodes and blocks together, that one lease holds."""
MAX_CHANGES = 256


@record
class Room:
    """What a volume's quotas have left, and the server's clock, which stamps every change."""

    size_bytes: int
    inodes: int
    now_ns: int


@record
class Delegated:
    facts: Facts
    """No attributes if it was refused. Else the inode's, and the names that were asked for."""
    room: Room
    first_number: int = 0
    """Of a new block."""
    stale: bool = False
    """A recall of this inode has yet to reach the caller, whose cache of it is therefore void."""


@request(280, Access.WRITE, Effect.REPEATABLE)
class Delegate(Request[Delegated]):
    """It waits for no other holder: an inode that is held, or was wanted lately, is refused."""

    inode: ReachableInode
    numbers: bool = False
    """Add a block of inode numbers."""
    names: bool = False
    """Send a directory's names, if they fit a page."""


@request(281, Access.WRITE, Effect.ONCE)
class GiveBack(Request[Done]):
    """End all of the lease's delegations."""


class ChangeKind(enum.IntEnum):
    MAKE = 1
    APPEND = 2
    SET = 3
    LINK = 4
    UNLINK = 5


@record
class Change:
    """`DelegatedTree` says what each kind means. A rename is a link and an unlink in one batch."""

    kind: int
    at_ns: int
    inode: int
    parent: int = 0
    name: bytes = b""
    mode: int = 0
    uid: int = 0
    gid: int = 0
    atime_ns: int = 0
    mtime_ns: int = 0
    ctime_ns: int = 0
    target: bytes = b""
    size_bytes: int = 0
    extent_offset: int = 0


@record
class Applied:
    stamp: int
    """It is the `data_version` of all that the batch made or appended to."""
    room: Room


@request(282, Access.WRITE, Effect.ONCE)
class ApplyChanges(Request[Applied]):
    """Make all of these changes, in order, or none. The caller may cache their results."""

    changes: tuple[Change, ...]
    extent: Extent | None
