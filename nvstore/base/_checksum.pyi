from collections.abc import Sequence

def crc32c(data: bytes | bytearray | memoryview, previous: int = 0, /) -> int: ...
def block_checksums(
    buffers: Sequence[bytes | bytearray | memoryview], prefix: bytes, first_block: int, /
) -> bytes: ...
def checked_ranges(
    blocks: memoryview, checksums: bytes, ranges: bytes, prefixes: list[bytes], mutable: bool, /
) -> list[bytes | bytearray | None]:
    """Cut the reply to a GetMany into its ranges, with None for each that fails a checksum."""
