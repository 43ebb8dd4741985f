"""The numbers and layouts of the NBD protocol (doc/proto.md of NetworkBlockDevice/nbd)."""

import enum
import errno
import struct
from collections.abc import Iterable

from nvstore.base.errors import Error
from nvstore.base.units import KIB, MIB
from nvstore.protocol.blocks import Span

DEFAULT_PORT = 10809
PREFERRED_BYTES = 4 * KIB
MAX_PAYLOAD_BYTES = 32 * MIB
MAX_STRING_BYTES = 4096
ALLOCATION_CONTEXT = b"base:allocation"
ALLOCATION_ID = 1

FIXED_NEWSTYLE, NO_ZEROES = 1, 2
GREETING = b"NBDMAGICIHAVEOPT" + (FIXED_NEWSTYLE | NO_ZEROES).to_bytes(2)
OPTION_MAGIC = b"IHAVEOPT"
OPTION = struct.Struct(">8sII")  # magic, option, length
REQUEST_MAGIC = 0x25609513
REQUEST = struct.Struct(">IHHQQI")  # magic, flags, command, cookie, offset, length


class Option(enum.IntEnum):
    EXPORT_NAME = 1
    ABORT = 2
    LIST = 3
    STARTTLS = 5
    INFO = 6
    GO = 7
    STRUCTURED_REPLY = 8
    LIST_META_CONTEXT = 9
    SET_META_CONTEXT = 10


class Reply(enum.IntEnum):
    ACK = 1
    SERVER = 2
    INFO = 3
    META_CONTEXT = 4
    UNSUPPORTED = 1 << 31 | 1
    POLICY = 1 << 31 | 2
    INVALID = 1 << 31 | 3
    TLS_REQUIRED = 1 << 31 | 5
    UNKNOWN = 1 << 31 | 6
    TOO_BIG = 1 << 31 | 9


class Info(enum.IntEnum):
    EXPORT = 0
    NAME = 1
    BLOCK_SIZE = 3


class Feature(enum.IntFlag):
    HAS_FLAGS = 1 << 0
    READ_ONLY = 1 << 1
    FLUSH = 1 << 2
    FUA = 1 << 3
    TRIM = 1 << 5
    WRITE_ZEROES = 1 << 6
    DONT_FRAGMENT = 1 << 7
    MULTI_CONN = 1 << 8
    FAST_ZERO = 1 << 11


# Plain numbers, because every request is compared with them.
READ, WRITE, DISCONNECT, FLUSH, TRIM, WRITE_ZEROES, BLOCK_STATUS = 0, 1, 2, 3, 4, 6, 7
FUA, NO_HOLE, DONT_FRAGMENT, ONLY_ONE, FAST_ZERO = 1, 2, 4, 8, 16

_OPTION_REPLY = struct.Struct(">QIII")  # magic, option, type, length
_OPTION_REPLY_MAGIC = 0x3E889045565A9
_SIMPLE = struct.Struct(">IIQ")  # magic, error, cookie
_SIMPLE_MAGIC = 0x67446698
_CHUNK = struct.Struct(">IHHQI")  # magic, flags, type, cookie, length
_DATA_CHUNK = struct.Struct(">IHHQIQ")  # and the offset
_CHUNK_MAGIC = 0x668E33EF
_DONE = 1
_DATA, _STATUS, _ERROR = 1, 5, 1 << 15 | 1
_HOLE_OF_ZEROS = 3

_EIO = 5
_ERRORS = {errno.EROFS: 1, errno.EINVAL: 22, errno.ENOSPC: 28, errno.EDQUOT: 28, errno.ENOTSUP: 95}


def option_reply(option: int, kind: Reply, data: bytes = b"") -> bytes:
    return _OPTION_REPLY.pack(_OPTION_REPLY_MAGIC, option, kind, len(data)) + data


def success(cookie: int) -> bytes:
    return _SIMPLE.pack(_SIMPLE_MAGIC, 0, cookie)


def data_header(cookie: int, offset: int, length: int) -> bytes:
    return _DATA_CHUNK.pack(_CHUNK_MAGIC, _DONE, _DATA, cookie, 8 + length, offset)


def status(cookie: int, spans: Iterable[Span]) -> bytes:
    body = ALLOCATION_ID.to_bytes(4) + b"".join(
        struct.pack(">II", span.length, 0 if span.stored else _HOLE_OF_ZEROS) for span in spans
    )
    return _CHUNK.pack(_CHUNK_MAGIC, _DONE, _STATUS, cookie, len(body)) + body


def failure(cookie: int, error: Error, structured: bool) -> bytes:
    code = _ERRORS.get(error.errno or 0, _EIO)
    if not structured:
        return _SIMPLE.pack(_SIMPLE_MAGIC, code, cookie)
    message = str(error)[: MAX_STRING_BYTES // 4].encode(errors="replace")
    body = struct.pack(">IH", code, len(message)) + message
    return _CHUNK.pack(_CHUNK_MAGIC, _DONE, _ERROR, cookie, len(body)) + body
