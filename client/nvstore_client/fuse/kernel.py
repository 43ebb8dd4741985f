"""The parts of the kernel's FUSE protocol (linux/fuse.h) that pyfuse3 does not pass on."""

import enum
import struct
from typing import NamedTuple


class Opcode(enum.IntEnum):
    LOOKUP = 1
    FORGET = 2
    GETATTR = 3
    SETATTR = 4
    UNLINK = 10
    OPEN = 14
    READ = 15
    WRITE = 16
    RELEASE = 18
    FSYNC = 20
    SETXATTR = 21
    GETXATTR = 22
    FLUSH = 25
    INIT = 26
    OPENDIR = 27
    RELEASEDIR = 29
    GETLK = 31
    SETLK = 32
    SETLKW = 33
    CREATE = 35
    INTERRUPT = 36
    IOCTL = 39
    BATCH_FORGET = 42
    FALLOCATE = 43
    READDIRPLUS = 44
    LSEEK = 46
    COPY_FILE_RANGE = 47
    TMPFILE = 51


FOR_PYFUSE3 = frozenset(
    (
        *(4, 5, 17, 34),  # setattr, readlink, statfs, access
        *(6, 8, 9, 13, 35),  # symlink, mknod, mkdir, link, create
        *(10, 11, 12, 45),  # unlink, rmdir, rename, rename2
        *(14, 15, 16, 18, 20, 25, 40),  # open, read, write, release, fsync, flush, poll
        *(22, 23, 24),  # getxattr, listxattr, removexattr
        *(30, 38),  # fsyncdir, destroy
    )
)
"""The only opcodes that libfuse gets to see. What it does with one that has no handler differs
between its releases, and 3.18 can leave FUSE_STATX unanswered, which hangs the caller for good."""


class Capability(enum.IntFlag):
    POSIX_LOCKS = 1 << 1
    ATOMIC_O_TRUNC = 1 << 3
    EXPORT_SUPPORT = 1 << 4
    DONT_MASK = 1 << 6
    FLOCK_LOCKS = 1 << 10
    PARALLEL_DIROPS = 1 << 18
    HANDLE_KILLPRIV = 1 << 19
    POSIX_ACL = 1 << 20
    CACHE_SYMLINKS = 1 << 23
    SETXATTR_EXT = 1 << 29
    INIT_EXT = 1 << 30
    DIRECT_IO_ALLOW_MMAP = 1 << 36


WRITE_FROM_CACHE = 1 << 0
HAS_LOCK_OWNER = 1 << 1
"""Set in the flags of a direct read or write, and not when the page cache is involved."""
WRITE_KILL_SUIDGID = 1 << 2
ACL_KILL_SGID = 1 << 0
RENAME_WHITEOUT = 1 << 2
LOCK_IS_FLOCK = 1 << 0
KEEP_SIZE, PUNCH_HOLE, ZERO_RANGE = 0x01, 0x02, 0x10
OPEN_DIRECT_IO, OPEN_KEEP_CACHE, OPEN_CACHE_DIR = 1 << 0, 1 << 1, 1 << 3
SET_ATIME_NOW = 1 << 7
SET_MTIME_NOW = 1 << 8


class RequestHeader(NamedTuple):
    size: int
    opcode: int
    unique: int
    node: int
    uid: int
    gid: int
    pid: int


IN_HEADER = struct.Struct("=IIQQIII4x")
OUT_HEADER = struct.Struct("=IiQ")

# Bodies, with only the fields that are used.
WRITE_IN = struct.Struct("=20xI8xI")  # write_flags, open flags
WRITE_RANGE_IN = struct.Struct("=8xQII8xI4x")  # offset, size, write_flags, open flags; then data
SETATTR_IN = struct.Struct("=I")  # valid
READ_IN = struct.Struct("=QQI")  # fh, offset, size
READ_FLAGS_IN = struct.Struct("=QQII")  # fh, offset, size, read_flags
DIRENT = struct.Struct("=QQII")  # ino, offset, name length, type; the name follows
FLUSH_IN = struct.Struct("=16xQ")  # lock_owner
BATCH_FORGET_IN = struct.Struct("=I4x")  # how many of the next follow
FORGET_ONE = struct.Struct("=Q8x")  # node
INTERRUPT_IN = struct.Struct("=Q")  # unique
LOCK_IN = struct.Struct("=QQQQIII")  # fh, owner, start, end, type, pid, lk_flags
LOCK_OUT = struct.Struct("=QQII")  # start, end, type, pid
FALLOCATE_IN = struct.Struct("=QQQI")  # fh, offset, length, mode
LSEEK_IN = struct.Struct("=QqI")  # fh, offset, whence
LSEEK_OUT = struct.Struct("=Q")  # offset
COPY_IN = struct.Struct("=QQ8xQQQ")  # fh_in, off_in, fh_out, off_out, len
WRITE_OUT = struct.Struct("=I4x")  # size
IOCTL_IN = struct.Struct("=Q4xI16x")  # fh, cmd
IOCTL_OUT = bytes(16)
SETXATTR_IN = struct.Struct("=II")  # size, flags
SETXATTR_MORE_IN = struct.Struct("=I4x")  # setxattr_flags, which follow under SETXATTR_EXT
GETXATTR_IN = struct.Struct("=I4x")  # size; the name follows
CREATE_IN = struct.Struct("=II")  # flags, mode
UMASK_IN = struct.Struct("=8xI")  # of a CREATE or a TMPFILE
OPEN_OUT = struct.Struct("=QI4x")  # fh, open_flags
ENTRY_OUT = struct.Struct("=QQQQII")  # nodeid, generation, two times, their ns; ATTR follows
ATTR_OUT = struct.Struct("=QI4x")  # attr_valid, its nanoseconds; ATTR follows
# ino, size, blocks, three times, their nanoseconds, mode, nlink, uid, gid, rdev, blksize
ATTR = struct.Struct("=QQQqqqIIIIIIIII4x")
LISTED_BYTES = ENTRY_OUT.size + ATTR.size + DIRENT.size
INVALIDATE_INODE_OUT = struct.Struct("=IiQQqq")  # OUT_HEADER, node, offset, length
INVALIDATE_ENTRY_OUT = struct.Struct("=IiQQI4x")  # OUT_HEADER, parent, name length; name follows
INVALIDATE_INODE, INVALIDATE_ENTRY = 2, 3

_FLAGS = struct.Struct("=I")
_QUEUE = struct.Struct("=HH")
_FLAGS_AT, _QUEUE_AT, _OFFER_FLAGS2_AT, _ANSWER_FLAGS2_AT = 12, 16, 16, 32
_MAX_WRITE_AT = 20

MAX_WRITE_BYTES = 1 << 20
"""libfuse offers 256 pages or more, and a page has up to 64 KiB on arm64."""


def inode_notice(node: int, offset: int, length: int) -> bytes:
    """Expires the attributes and, unless the offset is negative, drops pages."""
    size = INVALIDATE_INODE_OUT.size
    return INVALIDATE_INODE_OUT.pack(size, INVALIDATE_INODE, 0, node, offset, length)


def entry_notice(parent: int, name: bytes) -> bytes:
    size = INVALIDATE_ENTRY_OUT.size + len(name) + 1
    return INVALIDATE_ENTRY_OUT.pack(size, INVALIDATE_ENTRY, 0, parent, len(name)) + name + b"\0"


def offered(init_in: bytes) -> int:
    flags: int = _FLAGS.unpack_from(init_in, _FLAGS_AT)[0]
    if flags & Capability.INIT_EXT:
        flags |= _FLAGS.unpack_from(init_in, _OFFER_FLAGS2_AT)[0] << 32
    return flags


def amend_init(init_out: bytes, add: int, remove: int, background_requests: int) -> bytes:
    """Change the capabilities in libfuse's answer to INIT, including those it does not know.

    Writes are limited in bytes and not in pages, since each part of a `writev` takes a page.
    """
    answer = bytearray(init_out)
    flags = _FLAGS.unpack_from(answer, _FLAGS_AT)[0]
    flags |= _FLAGS.unpack_from(answer, _ANSWER_FLAGS2_AT)[0] << 32
    flags = flags & ~int(remove) | int(add)
    if flags >> 32:
        flags |= int(Capability.INIT_EXT)
    _FLAGS.pack_into(answer, _FLAGS_AT, flags & 0xFFFFFFFF)
    _FLAGS.pack_into(answer, _ANSWER_FLAGS2_AT, flags >> 32)
    _QUEUE.pack_into(answer, _QUEUE_AT, background_requests, background_requests * 3 // 4)
    (max_write_bytes,) = _FLAGS.unpack_from(answer, _MAX_WRITE_AT)
    _FLAGS.pack_into(answer, _MAX_WRITE_AT, min(max_write_bytes, MAX_WRITE_BYTES))
    return bytes(answer)
