"""Log pages. A batch of records fills whole pages, so that no page is ever written twice."""

import struct
from typing import NamedTuple

from nvstore.base.checksum import BLOCK_BYTES, CHECKSUM_BYTES, crc32c

STAMP_BYTES = 16
"""A log's stamp is the device's nonce, then the log's own."""

_HEADER = struct.Struct("<16sIIHHQ")
_CHECKED_BYTES = BLOCK_BYTES - CHECKSUM_BYTES
_LAST_OF_BATCH = 1

PAYLOAD_BYTES = _CHECKED_BYTES - _HEADER.size


class LogPage(NamedTuple):
    sequence: int
    batch: int
    """The sequence number of its batch's first page."""
    ends_batch: bool
    witness: int
    payload: bytes


def pages_for(size_bytes: int) -> int:
    return max(1, -(-size_bytes // PAYLOAD_BYTES))


def pack_batch(stamp: bytes, first_sequence: int, witness: int, records: bytes) -> bytes:
    count, parts = pages_for(len(records)), []
    for index in range(count):
        payload = records[index * PAYLOAD_BYTES : (index + 1) * PAYLOAD_BYTES]
        flags = _LAST_OF_BATCH if index == count - 1 else 0
        sequence = first_sequence + index
        header = _HEADER.pack(stamp, sequence, first_sequence, len(payload), flags, witness)
        checked = (header + payload).ljust(_CHECKED_BYTES, b"\0")
        parts += [checked, crc32c(checked).to_bytes(CHECKSUM_BYTES, "little")]
    return b"".join(parts)


def unpack_page(raw: memoryview, stamp: bytes, sequence: int) -> LogPage | None:
    """Return None unless `raw` is intact, and is this page of this log."""
    found_stamp, found_sequence, batch, size_bytes, flags, witness = _HEADER.unpack_from(raw)
    if found_stamp != stamp or found_sequence != sequence:
        return None
    if crc32c(raw[:_CHECKED_BYTES]) != int.from_bytes(raw[_CHECKED_BYTES:], "little"):
        return None
    payload = bytes(raw[_HEADER.size : _HEADER.size + size_bytes])
    return LogPage(sequence, batch, bool(flags & _LAST_OF_BATCH), witness, payload)
