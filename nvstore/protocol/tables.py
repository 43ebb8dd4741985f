"""Where the bytes of many small files lie, as packed columns with no object for each file.

A file is a run of parts. A part is a range of a source, which is one shard of one extent, and a
source has copies. Columns of numbers are little-endian arrays of 32 bits, unless they say so.
"""

import enum
import struct

from nvstore.protocol.codec import record
from nvstore.protocol.files import Entry
from nvstore.protocol.request import Access, ReachableInode, Request, request

MAX_LOCATED_PATHS = 1024
SOURCE_BYTES = 18
COPY = struct.Struct("<Q16s")
"""A device and a key."""


class RowStatus(enum.IntEnum):
    MAPPED = 0
    """A regular file, which is its parts joined."""
    MISSING = 1
    UNMAPPED = 2
    """The caller has to ask about this path alone: a large or sparse file, or not a file."""


@record
class FileTable:
    statuses: bytes
    """A byte for each file."""
    part_starts: bytes
    """Where each file's parts begin, and then their count."""
    parts: bytes
    """For each, the number of its source, an offset there and a length."""
    sources: bytes
    """For each, an extent id and then a shard in 16 bits."""
    copy_starts: bytes
    """Where each source's copies begin, and then their count."""
    copies: bytes
    grants: tuple[bytes, ...] = ()
    """Under a token, one for each source."""


@record
class Located:
    table: FileTable
    inodes: bytes
    """Of 64 bits, with 0 for a file that is not mapped."""


@request(73, Access.READ)
class LocateMany(Request[Located]):
    """Walk each path, following links, and map the small files, all at one instant."""

    start: ReachableInode
    paths: tuple[bytes, ...]


@record
class FilePage:
    names: tuple[bytes, ...]
    """Of regular files, and of links to them."""
    table: FileTable | None
    directories: tuple[Entry, ...]
    next_after: bytes
    """Empty on the last page."""


@request(74, Access.READ)
class ListFiles(Request[FilePage]):
    """A page of a directory, in byte order. Only a snapshot's files are mapped, and for a
    token only in a stored index, since other grants soon expire."""

    directory: ReachableInode
    after: bytes
