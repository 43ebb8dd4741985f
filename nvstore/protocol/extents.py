"""Extents and their copies, and the requests that a storage daemon answers."""

import hashlib
import struct
from typing import NewType

from nvstore.base.checksum import BLOCK_BYTES, blocks_for
from nvstore.protocol.codec import record
from nvstore.protocol.limits import EXTENT_BYTES
from nvstore.protocol.request import Access, Done, Effect, Request, request

DeviceId = NewType("DeviceId", int)
"""A random positive 63-bit number, chosen when the device is formatted."""
LeaseId = NewType("LeaseId", int)
Key = NewType("Key", bytes)
"""Names one stored copy, for ever: a lease's random id, then a serial number of that lease."""
ExtentId = NewType("ExtentId", bytes)
"""Drawn from the same serial numbers as keys. It stays when copies move."""

KEY_BYTES = 16
DIGEST_BYTES = 8
PLAIN_ENCODING = 0


def make_key(lease: LeaseId, serial: int) -> Key:
    return Key(lease.to_bytes(8) + serial.to_bytes(8))


def split_key(key: bytes) -> tuple[LeaseId, int]:
    return LeaseId(int.from_bytes(key[:8])), int.from_bytes(key[8:])


def format_device_id(device: int) -> str:
    return f"{device:016x}"


def digest_of(checksums: bytes) -> bytes:
    return hashlib.blake2b(checksums, digest_size=DIGEST_BYTES).digest()


def shard_bytes(size_bytes: int, data_shards: int) -> int:
    """Data shards are consecutive runs of whole blocks, all as long, filled up with zeros."""
    return blocks_for(-(-size_bytes // data_shards)) * BLOCK_BYTES


@record
class Copy:
    key: Key
    device: DeviceId
    shard: int = 0
    encoding: int = PLAIN_ENCODING


@record
class Extent:
    """Immutable bytes. With one data shard and no parity, every copy holds all of them."""

    id: ExtentId
    size_bytes: int
    copies: tuple[Copy, ...]
    digest: bytes
    """Eight bytes of BLAKE2b for each shard, over that shard's block checksums."""
    data_shards: int = 1
    parity_shards: int = 0
    grant: bytes = b""
    """In a map for a token: lets it read the blocks that this file uses."""

    @property
    def shard_bytes(self) -> int:
        return shard_bytes(self.size_bytes, self.data_shards)

    def shard_digest(self, shard: int) -> bytes:
        return self.digest[shard * DIGEST_BYTES : (shard + 1) * DIGEST_BYTES]


@request(1, Access.WRITE, Effect.REPEATABLE, payload_bytes=EXTENT_BYTES)
class Put(Request[Done]):
    """Store the payload, a whole number of blocks, and answer once it is durable.

    Fails with NoSpace, Corrupt (the payload does not match `checksums`), DeviceFailed, or
    AlreadyExists (the key holds something else; the same Put again succeeds).
    """

    device: DeviceId
    key: Key
    extent: ExtentId
    shard: int
    checksums: bytes
    encoding: int = PLAIN_ENCODING
    grant: bytes = b""
    """Empty on a connection that proved the cluster key."""
    upkeep: bool = False
    """Compaction's, which may use the device's headroom."""


MAX_PUTS = 4


@request(9, Access.WRITE, Effect.REPEATABLE, payload_bytes=EXTENT_BYTES)
class PutMany(Request[Done]):
    """Like each Put, or none of them. They name one device, and their payloads follow in order."""

    puts: tuple[Put, ...]


@record
class Blocks:
    """The stored checksums of the blocks in the payload. The reader compares them."""

    checksums: bytes


@request(2, Access.READ)
class Get(Request[Blocks]):
    """Read blocks of a copy. Fails with CopyMissing, Corrupt or DeviceFailed."""

    device: DeviceId
    key: Key
    first_block: int
    block_count: int
    grant: bytes = b""
    upkeep: bool = False


RANGE = struct.Struct("<III")
"""The number of a key in its request, then an offset in that copy and a length, in bytes."""


@record
class ManyBlocks:
    checksums: bytes
    failed: tuple[int, ...] = ()
    """The numbers of the ranges that could not be read. Their blocks and checksums are zeros."""


@request(8, Access.READ)
class GetMany(Request[ManyBlocks]):
    """Read the blocks that each range touches, together no more than an extent, in order."""

    device: DeviceId
    keys: tuple[Key, ...]
    ranges: bytes
    """Packed as RANGE."""
    grants: tuple[bytes, ...] = ()
    """One for each key, or none."""
    upkeep: bool = False
