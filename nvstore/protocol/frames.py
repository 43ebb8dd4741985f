"""Frames: a fixed header, a msgpack body, then raw payload.

The header has a checksum of its own, so that no length is believed before it is checked. The
payload is covered by the block checksums in the body.
"""

import enum
import struct
from typing import NamedTuple

from nvstore.base.checksum import crc32c
from nvstore.base.errors import InvalidArgument, ProtocolError
from nvstore.protocol.limits import EXTENT_BYTES, MAX_BODY_BYTES

_FIELDS = struct.Struct("<BBHIIIQQQQ")
HEADER_BYTES = _FIELDS.size + 4


class FrameKind(enum.IntEnum):
    REQUEST = 1
    REPLY = 2
    FAILURE = 3
    WORKING = 4
    """Sent by a server that owes a reply and has been silent, to show that it is alive."""
    LENT_REPLY = 5
    """A reply whose payload the server keeps unchanged until it gets a receipt."""
    RECEIPT = 6


class RequestOrigin(NamedTuple):
    """Whose request this is. The sender has the replies to all sequences below `watermark`."""

    lease: int = 0
    sequence: int = 0
    watermark: int = 0


NO_ORIGIN = RequestOrigin()


class Header(NamedTuple):
    kind: int
    code: int
    body_bytes: int
    payload_bytes: int
    body_checksum: int
    call: int
    origin: RequestOrigin


def pack_frame(
    kind: FrameKind,
    call: int,
    body: bytes = b"",
    payload_bytes: int = 0,
    code: int = 0,
    origin: RequestOrigin = NO_ORIGIN,
) -> bytes:
    """Return a frame up to its payload."""
    if len(body) > MAX_BODY_BYTES:
        raise InvalidArgument(f"a message of {len(body)} bytes is over the limit of the wire")
    fields = _FIELDS.pack(kind, 0, code, len(body), payload_bytes, crc32c(body), call, *origin)
    return b"".join((fields, crc32c(fields).to_bytes(4, "little"), body))


def unpack_header(raw: bytes | memoryview) -> Header:
    if len(raw) != HEADER_BYTES or crc32c(raw[:-4]) != int.from_bytes(raw[-4:], "little"):
        raise ProtocolError("a frame header does not match its checksum")
    kind, flags, code, body_bytes, payload_bytes, checksum, call, *origin = _FIELDS.unpack_from(raw)
    if flags or not FrameKind.REQUEST <= kind <= FrameKind.RECEIPT:
        raise ProtocolError(f"a frame has the unknown kind {kind} or flags {flags}")
    if body_bytes > MAX_BODY_BYTES or payload_bytes > EXTENT_BYTES:
        raise ProtocolError(f"a frame of {body_bytes + payload_bytes} bytes is over the limit")
    return Header(kind, code, body_bytes, payload_bytes, checksum, call, RequestOrigin(*origin))


def check_body(header: Header, body: bytes | memoryview) -> None:
    if crc32c(body) != header.body_checksum:
        raise ProtocolError("a frame body does not match its checksum")
