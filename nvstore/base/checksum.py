"""Block checksums, which cover a block's identity as well as its bytes."""

from collections.abc import Sequence

from nvstore.base import _checksum
from nvstore.base._checksum import checked_ranges, crc32c
from nvstore.base.buffers import Bytes

__all__ = [
    "BLOCK_BYTES",
    "CHECKSUM_BYTES",
    "block_checksums",
    "blocks_for",
    "checked_ranges",
    "checksum_prefix",
    "crc32c",
]

BLOCK_BYTES = 4096
CHECKSUM_BYTES = 4


def block_checksums(
    buffers: Sequence[Bytes], extent: bytes, shard: int, first_block: int = 0
) -> bytes:
    """Return CRC32C(extent, shard: u16, block number: u32, data) for each block, little-endian.

    The buffers must add up to whole blocks, but may be cut anywhere.
    """
    return _checksum.block_checksums(buffers, checksum_prefix(extent, shard), first_block)


def checksum_prefix(extent: bytes, shard: int) -> bytes:
    return extent + shard.to_bytes(2, "little")


def blocks_for(size_bytes: int) -> int:
    return -(-size_bytes // BLOCK_BYTES)
