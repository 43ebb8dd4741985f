def count_blocks(ranges: bytes, key_count: int, /) -> int:
    """Return how many blocks the ranges take, or 0 if one is empty or has no key."""

def place(
    entries: list[bytes], known: list[bytes | None], ranges: bytes, /
) -> tuple[bytes, list[int]]:
    """Return the pieces to read, in the device's order, and the entries that lack checksums.

    In memory the ranges come first, then a checksum block for each of those entries. Raise
    ValueError if a range goes past its copy.
    """

def checksums(entries: list[bytes], known: list[bytes | None], ranges: bytes, /) -> bytes:
    """Return those of each range's blocks, from `known` or from the entry itself."""
